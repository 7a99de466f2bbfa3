// The online softmax, in base 2.
//
// Each row keeps a running max, and the sum of its unnormalised probabilities P relative to that.
// The max may lag: any value gives the same result, so long as no P overflows and the largest do
// not vanish.
//
// P meets V rounded to 16 bits, but is summed unrounded. That leaves a dominant key's rounding
// error in the output, where the backward pass would magnify it. So with kSaves the softmax records
// that error for the backward. The output has the same bits either way.
#pragma once

#include "device/attention/softmax_state.cuh"
#include "device/shared/forward_arguments.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// How a row's probability divides between its keys and its sink.
class SinkFractions {
 public:
  /// The keys' lead is taken from the maximum, since a huge LSE has lost the sum.
  __forceinline__ SinkFractions(RowSum keys, float unit, float sink)
      : lead_(keys.sum == 0 ? -ptx::infinity() : ptx::fma(keys.max, unit, -sink) + ln(keys.sum)),
        lesser_(ptx::exp2(-ptx::abs(lead_) * kLog2e)),
        lse_(ptx::max(lse_of(keys, unit), sink) + ln(1 + lesser_)) {}

  static __forceinline__ float ln(float x) { return ptx::log2(x) * kLn2; }
  static __forceinline__ float lse_of(RowSum keys, float unit) {
    return ptx::fma(keys.max, unit, ln(keys.sum));
  }

  [[nodiscard]] __forceinline__ float lse() const { return lse_; }
  [[nodiscard]] __forceinline__ float of_keys() const { return fraction(lead_ >= 0); }
  [[nodiscard]] __forceinline__ float of_sink() const { return fraction(lead_ < 0); }

 private:
  [[nodiscard]] __forceinline__ float fraction(bool is_greater) const {
    return (is_greater ? 1.0F : lesser_) * ptx::reciprocal(1 + lesser_);
  }

  float lead_;    // of the keys over the sink, as a logit
  float lesser_;  // the smaller fraction over the larger
  float lse_;
};

/// What is known of a row once the softmax has ended.
struct RowResult {
  float lse;
  RowSum keys;
};

/// kOptimized folds the subtraction into the exponent's FMA, and lets the running max lag behind
/// the true one, so that most blocks need no rescaling. Without it every block rescales.
template <Element kElement, int kLaneRows, bool kOptimized, bool kSaves = false>
class OnlineSoftmax {
 public:
  explicit __forceinline__ OnlineSoftmax(const Scalars& scalars) : scalars_(scalars) { restart(); }

  __forceinline__ void restart() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      max_[i] = kLowestFloat;
      sum_[i] = excess_[i] = 0;
    }
  }

  /// Turns a block of scores into P, and rescales the output so far to match.
  template <bool kFirstBlock, class Scores, class Output>
  __forceinline__ void update(Scores& scores, Output& output) {
    float new_max[kLaneRows];
    float highest[kLaneRows];
    float shift[kLaneRows];
    bool outgrown = find_shifts(shift);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      highest[i] = scores.fold_row(i, kSaves ? scores(i, 0) : max_[i], kMax);
      new_max[i] = kSaves ? ptx::max(highest[i], max_[i]) : highest[i];
      outgrown |= ptx::fma(new_max[i], unit(), shift[i]) > kHeadroom;
    }
    if (!kOptimized || kFirstBlock || ptx::any_lane(outgrown)) [[unlikely]] {
      raise_max<(kOptimized && kFirstBlock)>(new_max, output);
      if (!kOptimized || ptx::any_lane(find_shifts(shift))) {
        subtract_max(scores, shift);
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) highest[i] -= max_[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      scores.map_row(i, [&](float score) { return probability(score, shift[i]); });
      sum_[i] = scores.fold_row(i, sum_[i], kAdd);
      if constexpr (kSaves) record_rounding(i, probability(highest[i], shift[i]));
    }
  }

  /// Multiplies the output by `gain` over the sums, and describes each row. sink_of(i) is the
  /// sink of the lane's row i.
  template <bool kHasSink, class Output, class SinkOf>
  __forceinline__ void finish(Output& output, RowResult (&rows)[kLaneRows], SinkOf sink_of,
                              float gain) const {
    bool has_empty_row = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const RowSum keys{max_[i], reduce_quad(sum_[i], kAdd), excess(i)};
      has_empty_row |= keys.sum == 0;
      float factor = gain * ptx::reciprocal(keys.sum);
      rows[i] = {SinkFractions::lse_of(keys, scalars_.unit), keys};
      if constexpr (kHasSink) {
        const SinkFractions fractions(keys, scalars_.unit, sink_of(i));
        factor *= fractions.of_keys();
        rows[i].lse = fractions.lse();
      }
      output.scale_row(i, factor);
    }
    if (ptx::any_lane(has_empty_row)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        output.map_row(i, [&](float value) { return rows[i].keys.sum == 0 ? 0.0F : value; });
      }
    }
  }

  /// In place of finish(), if the keys were only a KV split. Its maxima are scores times `unit`.
  template <class Output>
  __forceinline__ void finish_split(PartialOutput<Output, kLaneRows>& split, float unit) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float sum = reduce_quad(sum_[i], kAdd);
      const bool saw_nothing = sum == 0;
      split.states[i] = {saw_nothing ? kLowestFloat : ptx::multiply(max_[i], unit), sum};
      if (ptx::any_lane(saw_nothing)) [[unlikely]] {
        split.values.map_row(i, [&](float value) { return saw_nothing ? 0.0F : value; });
      }
    }
  }

  /// The row's RowSum::excess.
  [[nodiscard]] __forceinline__ float excess(int i) const {
    return kSaves ? reduce_quad(excess_[i], kAdd) : 0;
  }

 protected:
  static constexpr auto kMax = [](float a, float b) { return ptx::max(a, b); };
  static constexpr auto kAdd = [](float a, float b) { return a + b; };

  /// What is still to be multiplied into a score to make it an exponent.
  [[nodiscard]] __forceinline__ float unit() const { return scalars_.unit_log2; }

  [[nodiscard]] __forceinline__ float probability(float score, float shift) const {
    return ptx::exp2(ptx::fma(score, unit(), shift));
  }

  __forceinline__ void record_rounding(int i, float p) {
    excess_[i] += ptx::unpack<kElement>(ptx::pack<kElement>(p, 0), 0) - p;
  }

  template <bool kNothingToRescale, class Output>
  __forceinline__ void raise_max(const float (&new_max)[kLaneRows], Output& output) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float raised = reduce_quad(new_max[i], kMax);
      if constexpr (!kNothingToRescale) {
        const float factor = ptx::exp2((max_[i] - raised) * unit());
        sum_[i] *= factor;
        excess_[i] *= factor;
        output.scale_row(i, factor);
      }
      max_[i] = raised;
    }
  }

  /// What the FMA adds to each row's scaled scores. True if one of them is too large for that.
  __forceinline__ bool find_shifts(float (&shift)[kLaneRows]) const {
    bool too_large = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      shift[i] = ptx::multiply(-max_[i], unit());
      too_large |= ptx::abs(shift[i]) > kLargestShift;
    }
    return too_large;
  }

  /// The slower way to shift, which is exact at any magnitude.
  template <class Scores>
  __forceinline__ void subtract_max(Scores& scores, float (&shift)[kLaneRows]) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      scores.map_row(i, [&](float score) { return score - max_[i]; });
      shift[i] = -0.0F;
    }
  }

  float max_[kLaneRows];
  float sum_[kLaneRows];     // of this lane's columns only, until the end
  float excess_[kLaneRows];  // what rounding added to them

 private:
  /// P may reach 2^8, which fp16 holds with room to spare.
  static constexpr float kHeadroom = 8;
  /// Beyond this, rounding max · scale would show in P, and at last overflow it.
  static constexpr float kLargestShift = 1024;

  const Scalars& scalars_;
};

/// An online softmax that does not look for maxima.
///
/// It computes a block's P against the running max that it has, and then checks the sum, which it
/// needs anyway: a small sum proves that no P overflowed. Otherwise it raises the max and computes
/// the block again. That needs S and P in registers at once.
template <Element kElement, class Scores, bool kSaves>
class OptimisticSoftmax : public OnlineSoftmax<kElement, Scores::kLaneRows, true, kSaves> {
  using Base = OnlineSoftmax<kElement, Scores::kLaneRows, true, kSaves>;
  static constexpr int kLaneRows = Scores::kLaneRows;

 public:
  using Base::Base;
  using Probabilities = Operand<Scores::kRows, Scores::kColumns>;

  /// Takes the first running max from a block. With any of a row's scores as its max no P is lost,
  /// and in bf16's range a few scores are enough to make a second try rare.
  __forceinline__ void seed(const Scores& scores, Range live) {
    float new_max[kLaneRows];
    find_maxima<kElement == Element::bf16>(new_max, scores, live);
    this->template raise_max<true>(new_max, scores);
  }

  /// Slices of the scores that do not meet `live` get P = 0.
  ///
  /// kSaves needs a lane's largest P wherever that may dominate its row. kIsEarly says that this is
  /// likely, as little has been summed so far. Other blocks look for it only on need.
  template <bool kIsEarly, class Output>
  __forceinline__ void update(Scores& scores, Range live, Probabilities& p, Output& output) {
    constexpr bool kLooksOnNeed = kSaves && !kIsEarly;
    float shift[kLaneRows];
    float sums[kLaneRows];
    float largest[kLaneRows];
    const bool too_large = this->find_shifts(shift);
    const float total = exponentiate(scores, live, shift, p, sums, largest);
    const bool overflows = too_large || !(total < kLargestSum);
    bool may_dominate = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) may_dominate |= dominates(sums, i);
    if (ptx::any_lane(overflows || (kLooksOnNeed && may_dominate))) [[unlikely]] {
      // After this a dominant P is 1, which rounds exactly.
      if (!kLooksOnNeed || ptx::any_lane(overflows)) {
        float new_max[kLaneRows];
        find_maxima<false>(new_max, scores, live);
        this->template raise_max<false>(new_max, output);
        this->subtract_max(scores, shift);
        exponentiate(scores, live, shift, p, sums, largest);
      } else {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          const float highest = scores.fold_row(i, scores(i, 0), Base::kMax);
          if (dominates(sums, i)) this->record_rounding(i, this->probability(highest, shift[i]));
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
  /// In bf16 P could be larger still, but its products with V must stay finite too.
  static constexpr float kLargestSum = kElement == Element::fp16 ? 0x1p15F : 0x1p20F;

  /// Below this ratio to the lane's earlier sum, a key's rounding costs about what it does in plain
  /// attention.
  [[nodiscard]] __forceinline__ bool dominates(const float (&sums)[kLaneRows], int i) const {
    return sums[i] > 3 * this->sum_[i];
  }

  template <bool kSampled>
  __forceinline__ void find_maxima(float (&new_max)[kLaneRows], const Scores& scores,
                                   Range live) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) new_max[i] = this->max_[i];
    Scores::for_each_slice([&](Range slice) {
      if (!live.meets(slice)) return;
#pragma unroll
      for (int j = slice.begin / 4; j < (kSampled ? slice.begin / 4 + 1 : slice.end / 4); ++j) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) new_max[i] = ptx::max(new_max[i], scores(i, j));
      }
    });
  }

  /// Returns the total of the lane's sums.
  __forceinline__ float exponentiate(const Scores& scores, Range live,
                                     const float (&shift)[kLaneRows], Probabilities& p,
                                     float (&sums)[kLaneRows], float (&largest)[kLaneRows]) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sums[i] = largest[i] = -0.0F;
    Scores::for_each_slice([&](Range slice) {
      if (live.meets(slice)) {
        p.fill_pairs(slice, [&](int i, int j) {
          const float first = this->probability(scores(i, j), shift[i]);
          const float second = this->probability(scores(i, j + 1), shift[i]);
          sums[i] += first + second;
          largest[i] = ptx::max_of_positive(largest[i], first, second);
          return ptx::pack<kElement>(first, second);
        });
      } else {
        p.fill_pairs(slice, [](int /*i*/, int /*j*/) { return 0U; });
      }
    });
    float total = -0.0F;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) total += sums[i];
    return total;
  }
};

}  // namespace tileattn::device
