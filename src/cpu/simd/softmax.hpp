#pragma once

#include <cfloat>

#include "cpu/simd/score_function.hpp"
#include "cpu/simd/vector.hpp"
#include "device/shared/saved.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// How a row's probability divides between its keys and its sink, which may be -inf.
struct SinkSplit {
  SinkSplit(device::RowSum keys, float sink, const Scale& scale) {
    if (keys.sum == 0) {
      lse = sink;
      of_keys = 0;
      of_sink = 1;
      return;
    }
    const double max_score = keys.max * scale.of_scores;
    const double log_sum = __builtin_log(keys.sum);
    lse = max_score + log_sum;
    if (sink == -kInfinity) return;
    const double log_odds = (max_score - sink) + log_sum;  // a huge LSE has lost the sum
    const double lesser = __builtin_exp(-__builtin_fabs(log_odds));
    lse = max<double>(sink, lse) + __builtin_log1p(lesser);
    of_keys = (log_odds < 0 ? lesser : 1) / (1 + lesser);
    of_sink = (log_odds < 0 ? 1 : lesser) / (1 + lesser);
  }

  double lse;
  double of_keys = 1;
  double of_sink = 0;
};

/// A softmax in each lane, fed a tile of scores at a time.
class OnlineSoftmax {
 public:
  OnlineSoftmax() = default;
  explicit OnlineSoftmax(const Scale& scale) : to_exponent_(scale.to_exponent()) {}

  /// Call with a tile's largest score before exponentiating it. Returns the factor that rescales
  /// everything summed under the old running max.
  Floats update_max(Floats tile_max) {
    const Floats old_max = max_;
    max_ = max(tile_max, old_max);
    const Floats rescale = probability(old_max);
    sum_ *= rescale;
    rounded_sum_ *= rescale;
    return rescale;
  }

  /// Not yet normalized.
  [[nodiscard]] Floats probability(Floats score) const {
    return exp2((score - max_) * to_exponent_);
  }

  void add(Floats tile_sum) { sum_ += tile_sum; }

  /// If P is rounded for its product with V, this takes the sum of the rounded probabilities.
  void add_rounded(Floats tile_sum) { rounded_sum_ += tile_sum; }

  /// The factor that gives an output of rounded probabilities the weight of the exact ones.
  [[nodiscard]] Floats rounding_correction() const {
    return sum_ == 0 ? Floats{} : sum_ / rounded_sum_;
  }

  /// The factors that bring two unnormalized outputs under one running max.
  struct Rescales {
    Floats own;
    Floats other;
  };

  /// Takes in the running max and the sum of other keys.
  Rescales merge(Floats other_max, Floats other_sum) {
    const Floats own = update_max(other_max);
    const Floats other = probability(other_max);
    add(other_sum * other);
    return {.own = own, .other = other};
  }

  [[nodiscard]] Floats running_max() const { return max_; }
  [[nodiscard]] Floats sum() const { return sum_; }

  /// Joins lanes that have been given the same maxima into one softmax.
  void join_lanes() { sum_ = broadcast(sum_of_lanes(sum_)); }

  void copy_first_lane() { sum_ = broadcast(sum_[0]); }

  /// Divides by the running sum. A lane that saw no key gives 0.
  [[nodiscard]] Floats normalized(Floats output) const {
    return sum_ == 0 ? Floats{} : output / sum_;
  }

  [[nodiscard]] device::RowSum row_sum(int lane) const { return {max_[lane], sum_[lane]}; }

  /// A lane's largest logit. Only its sum tells if it saw no key, or a NaN.
  [[nodiscard]] float max_score(int lane, const Scale& scale) const {
    if (sum_[lane] == 0) return -kInfinity;
    return sum_[lane] > 0 ? static_cast<float>(max_[lane] * scale.of_scores) : sum_[lane];
  }

  /// Ends a lane: adds the sink, which may be -inf, to its sum, and returns its log-sum-exp.
  float finalize(int lane, float sink, const Scale& scale) {
    const SinkSplit split(row_sum(lane), sink, scale);
    if (sum_[lane] != 0) sum_[lane] = static_cast<float>(sum_[lane] / split.of_keys);
    return static_cast<float>(split.lse);
  }

 private:
  Floats max_ = broadcast(-FLT_MAX);  // not -inf, which would turn a masked score into NaN
  Floats sum_{};
  Floats rounded_sum_{};
  float to_exponent_ = 0;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
