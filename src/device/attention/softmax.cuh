// The online softmax, in base 2.
//
// Each row keeps a reference score, and the sum of its weights relative to that reference. Any
// reference gives the same result, so long as no weight overflows and the largest do not vanish.
//
// P meets V rounded to 16 bits, but is summed unrounded. That leaves a dominant key's rounding
// error in the output, where the backward pass would magnify it. So with kSaves the softmax records
// that error for the backward. The output has the same bits either way.
#pragma once

#include "device/attention/piece_weights.cuh"
#include "device/shared/forward_arguments.hpp"
#include "device/shared/saved.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// How a row's probability divides between its keys and its sink.
class SinkSplit {
 public:
  /// The keys' lead is taken from the maximum, since a huge LSE has lost the sum.
  __forceinline__ SinkSplit(RowSum keys, float unit, float sink)
      : lead_(keys.sum == 0 ? -ptx::infinity() : ptx::fma(keys.max, unit, -sink) + ln(keys.sum)),
        lesser_(ptx::exp2(-ptx::abs(lead_) * kLog2e)),
        lse_(ptx::max(lse_of(keys, unit), sink) + ln(1 + lesser_)) {}

  static __forceinline__ float ln(float x) { return ptx::log2(x) * kLn2; }
  static __forceinline__ float lse_of(RowSum keys, float unit) {
    return ptx::fma(keys.max, unit, ln(keys.sum));
  }

  [[nodiscard]] __forceinline__ float lse() const { return lse_; }
  [[nodiscard]] __forceinline__ float of_keys() const { return split(lead_ >= 0); }
  [[nodiscard]] __forceinline__ float of_sink() const { return split(lead_ < 0); }

 private:
  [[nodiscard]] __forceinline__ float split(bool is_greater) const {
    return (is_greater ? 1.0F : lesser_) * ptx::reciprocal(1 + lesser_);
  }

  float lead_;    // of the keys over the sink, as a logit
  float lesser_;  // the smaller share over the larger
  float lse_;
};

/// What is known of a row once the softmax has ended.
struct RowResult {
  float lse;
  RowSum keys;
};

/// kOptimized folds the subtraction into the exponent's FMA, and lets the reference lag behind the
/// row's maximum, so that most blocks need no rescaling. Without it every block rescales.
template <Element kElement, int kLaneRows, bool kOptimized, bool kSaves = false>
class OnlineSoftmax {
 public:
  explicit __forceinline__ OnlineSoftmax(const Scalars& scalars) : scaling_(scalars) { restart(); }

  __forceinline__ void restart() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      reference_[i] = kLowestFloat;
      sum_[i] = excess_[i] = 0;
    }
  }

  /// Turns a block of scores into weights, and keeps the output so far on the same footing.
  template <bool kFirstBlock, class Scores, class Output>
  __forceinline__ void update(Scores& scores, Output& output) {
    float peak[kLaneRows];
    float highest[kLaneRows];
    float shift[kLaneRows];
    bool outgrown = find_shifts(shift);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      highest[i] = scores.fold_row(i, kSaves ? scores(i, 0) : reference_[i], kMax);
      peak[i] = kSaves ? ptx::max(highest[i], reference_[i]) : highest[i];
      outgrown |= ptx::fma(peak[i], unit(), shift[i]) > kHeadroom;
    }
    if (!kOptimized || kFirstBlock || ptx::any_lane(outgrown)) [[unlikely]] {
      raise_references<(kOptimized && kFirstBlock)>(peak, output);
      if (!kOptimized || ptx::any_lane(find_shifts(shift))) {
        subtract_references(scores, shift);
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) highest[i] -= reference_[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      scores.map_row(i, [&](float score) { return weight(score, shift[i]); });
      sum_[i] = scores.fold_row(i, sum_[i], kAdd);
      if constexpr (kSaves) record_rounding(i, weight(highest[i], shift[i]));
    }
  }

  /// Multiplies the output by `gain` over the sums, and describes each row.
  template <bool kHasSink, class Output>
  __forceinline__ void finish(Output& output, RowResult (&rows)[kLaneRows], float sink,
                              float gain) const {
    bool has_empty_row = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const RowSum keys{reference_[i], reduce_quad(sum_[i], kAdd),
                        kSaves ? reduce_quad(excess_[i], kAdd) : 0};
      has_empty_row |= keys.sum == 0;
      float factor = gain * ptx::reciprocal(keys.sum);
      rows[i] = {SinkSplit::lse_of(keys, scaling_.unit), keys};
      if constexpr (kHasSink) {
        const SinkSplit split(keys, scaling_.unit, sink);
        factor *= split.of_keys();
        rows[i].lse = split.lse();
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

  /// In place of finish(), if the keys were only a piece. Kept apart from the peak, the total is
  /// not lost beside a huge one.
  template <class Output>
  __forceinline__ void finish_piece(PieceResult<Output, kLaneRows>& piece) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float sum = reduce_quad(sum_[i], kAdd);
      const bool saw_nothing = sum == 0;
      piece.weights[i] = {saw_nothing ? kLowestFloat : ptx::multiply(reference_[i], scaling_.unit),
                          sum};
      if (ptx::any_lane(saw_nothing)) [[unlikely]] {
        piece.values.map_row(i, [&](float value) { return saw_nothing ? 0.0F : value; });
      }
    }
  }

 protected:
  static constexpr auto kMax = [](float a, float b) { return ptx::max(a, b); };
  static constexpr auto kAdd = [](float a, float b) { return a + b; };

  /// What is still to be multiplied into a score to make it an exponent.
  [[nodiscard]] __forceinline__ float unit() const { return scaling_.unit_log2; }

  [[nodiscard]] __forceinline__ float weight(float score, float shift) const {
    return ptx::exp2(ptx::fma(score, unit(), shift));
  }

  __forceinline__ void record_rounding(int i, float weight) {
    excess_[i] += ptx::unpack<kElement>(ptx::pack<kElement>(weight, 0), 0) - weight;
  }

  template <bool kNothingToRescale, class Output>
  __forceinline__ void raise_references(const float (&peak)[kLaneRows], Output& output) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float raised = reduce_quad(peak[i], kMax);
      if constexpr (!kNothingToRescale) {
        const float factor = ptx::exp2((reference_[i] - raised) * unit());
        sum_[i] *= factor;
        excess_[i] *= factor;
        output.scale_row(i, factor);
      }
      reference_[i] = raised;
    }
  }

  /// What the FMA adds to each row's scaled scores. True if one of them is too large for that.
  __forceinline__ bool find_shifts(float (&shift)[kLaneRows]) const {
    bool too_large = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      shift[i] = ptx::multiply(-reference_[i], unit());
      too_large |= ptx::abs(shift[i]) > kLargestShift;
    }
    return too_large;
  }

  /// The slower way to shift, which is exact at any magnitude.
  template <class Scores>
  __forceinline__ void subtract_references(Scores& scores, float (&shift)[kLaneRows]) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      scores.map_row(i, [&](float score) { return score - reference_[i]; });
      shift[i] = -0.0F;
    }
  }

  float reference_[kLaneRows];
  float sum_[kLaneRows];     // of this lane's columns only, until the end
  float excess_[kLaneRows];  // what rounding added to them

 private:
  /// Weights may reach 2^8, which fp16 holds with room to spare.
  static constexpr float kHeadroom = 8;
  /// Beyond this, rounding reference * scale would show in the weights, and at last overflow them.
  static constexpr float kLargestShift = 1024;

  const Scalars& scaling_;
};

}  // namespace tileattn::device
