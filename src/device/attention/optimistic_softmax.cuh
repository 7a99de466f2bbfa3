// An online softmax that does not look for maxima.
//
// It weighs a block against the reference that it has, and then checks the sum, which it needs
// anyway: a small sum proves that no weight overflowed. Otherwise it raises the reference and
// weighs the block again. That needs the scores and the weights in registers at once.
#pragma once

#include "device/attention/softmax.cuh"

namespace tileattn::device {

template <Element kElement, class Scores, bool kSaves>
class OptimisticSoftmax : public OnlineSoftmax<kElement, Scores::kLaneRows, true, kSaves> {
  using Base = OnlineSoftmax<kElement, Scores::kLaneRows, true, kSaves>;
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
  ///
  /// kSaves needs a lane's largest weight wherever that may dominate its row. kIsEarly says that
  /// this is likely, as little has been summed so far. Other blocks look for it only on need.
  template <bool kIsEarly, class Output>
  __forceinline__ void weigh(Scores& scores, Range live, Weights& weights, Output& output) {
    constexpr bool kLooksOnNeed = kSaves && !kIsEarly;
    float shift[kLaneRows];
    float sums[kLaneRows];
    float largest[kLaneRows];
    const bool too_large = this->find_shifts(shift);
    const float total = exponentiate(scores, live, shift, weights, sums, largest);
    const bool overflows = too_large || !(total < kLargestSum);
    bool may_dominate = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) may_dominate |= dominates(sums, i);
    if (ptx::any_lane(overflows || (kLooksOnNeed && may_dominate))) [[unlikely]] {
      // After this a dominant weight is 1, which rounds exactly.
      if (!kLooksOnNeed || ptx::any_lane(overflows)) {
        float peak[kLaneRows];
        find_peaks<false>(peak, scores, live);
        this->template raise_references<false>(peak, output);
        this->subtract_references(scores, shift);
        exponentiate(scores, live, shift, weights, sums, largest);
      } else {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          const float peak = scores.fold_row(i, scores(i, 0), Base::kMax);
          if (dominates(sums, i)) this->record_rounding(i, this->weight(peak, shift[i]));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      this->sum_[i] += sums[i];
      if constexpr (kSaves && kIsEarly) this->record_rounding(i, largest[i]);
    }
  }

 private:
  /// In bf16 the weights could be larger still, but their products with V must stay finite too.
  static constexpr float kLargestSum = kElement == Element::fp16 ? 0x1p15F : 0x1p20F;

  /// Below this ratio to the lane's earlier sum, a key's rounding costs about what it does in plain
  /// attention.
  [[nodiscard]] __forceinline__ bool dominates(const float (&sums)[kLaneRows], int i) const {
    return sums[i] > 3 * this->sum_[i];
  }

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
