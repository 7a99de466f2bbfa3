// An online softmax that does not look for maxima.
//
// It weighs a block against the reference that it has, and then checks the sum, which it needs
// anyway: a small sum proves that no weight overflowed. Otherwise it raises the reference and
// weighs the block again. That needs the scores and the weights in registers at once.
#pragma once

#include "device/attention/softmax.cuh"

namespace tileattn::device {

template <Element kElement, class Scores>
class OptimisticSoftmax : public OnlineSoftmax<kElement, Scores::kLaneRows, true> {
  using Base = OnlineSoftmax<kElement, Scores::kLaneRows, true>;
  static constexpr int kLaneRows = Scores::kLaneRows;

 public:
  using Base::Base;
  using Weights = Operand<Scores::kRows, Scores::kColumns>;

  /// Takes the first references from a block. Any score of a row will do as one that loses no
  /// weight, and in bf16's range a few are enough to make a second try rare.
  __forceinline__ void seed(const Scores& scores, Range live) {
    float peak[kLaneRows];
    find_peaks<kElement == Element::bf16>(peak, scores, live);
    this->template raise_references<true>(peak, scores);
  }

  /// Slices of the scores that do not meet `live` get weights of 0.
  template <class Output>
  __forceinline__ void weigh(Scores& scores, Range live, Weights& weights, Output& output) {
    float shift[kLaneRows];
    float sums[kLaneRows];
    float largest[kLaneRows];
    const bool too_large = this->find_shifts(shift);
    const float total = exponentiate(scores, live, shift, weights, sums, largest);
    if (ptx::any_lane(too_large || !(total < kLargestSum))) [[unlikely]] {
      float peak[kLaneRows];
      find_peaks<false>(peak, scores, live);
      this->template raise_references<false>(peak, output);
      this->subtract_references(scores, shift);
      exponentiate(scores, live, shift, weights, sums, largest);
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) this->sum_[i] += sums[i];
    this->add_rounding_errors(largest);
  }

 private:
  /// In bf16 the weights could be larger still, but their products with V must stay finite too.
  static constexpr float kLargestSum = kElement == Element::fp16 ? 0x1p15F : 0x1p20F;

  template <bool kSampled>
  __forceinline__ void find_peaks(float (&peak)[kLaneRows], const Scores& scores,
                                  Range live) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) peak[i] = this->reference_[i];
    Scores::for_each_slice([&](Range slice) {
      if (!live.meets(slice)) return;
#pragma unroll
      for (int j = slice.begin / 4; j < (kSampled ? slice.begin / 4 + 1 : slice.end / 4); ++j) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) peak[i] = ptx::max(peak[i], scores(i, j));
      }
    });
  }

  /// Returns the total of the lane's sums.
  __forceinline__ float exponentiate(const Scores& scores, Range live,
                                     const float (&shift)[kLaneRows], Weights& weights,
                                     float (&sums)[kLaneRows], float (&largest)[kLaneRows]) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sums[i] = largest[i] = -0.0F;
    Scores::for_each_slice([&](Range slice) {
      if (live.meets(slice)) {
        weights.fill_pairs(slice, [&](int i, int j) {
          const float first = this->weight(scores(i, j), shift[i]);
          const float second = this->weight(scores(i, j + 1), shift[i]);
          sums[i] += first + second;
          largest[i] = ptx::max_of_positive(largest[i], first, second);
          return ptx::pack<kElement>(first, second);
        });
      } else {
        weights.fill_pairs(slice, [](int /*i*/, int /*j*/) { return 0U; });
      }
    });
    float total = -0.0F;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) total += sums[i];
    return total;
  }
};

}  // namespace tileattn::device
