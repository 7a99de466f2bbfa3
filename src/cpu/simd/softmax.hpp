#pragma once

#include <cfloat>
#include <numbers>

#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// 2^x for x <= 0, good to about one last place, exactly 1 at 0, and NaN for NaN.
/// Results too small to matter become 0, long before they or their products are slow subnormals.
inline Floats exp2(Floats x) {
  constexpr float kNegligible = -96;
  // Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  // A minimax fit of (2^f - 1) / f on [-0.5, 0.5], highest power first.
  constexpr Array<float, 6> kFit{
      {0.00015353362F, 0.0013398875F, 0.009618437F, 0.055503324F, 0.24022648F, 0.6931472F}};

  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats fit = broadcast(kFit[0]);
#pragma GCC unroll 5
  for (int i = 1; i < 6; ++i) fit = fit * fraction + kFit[i];
  const Floats power = (fit * fraction + 1) * bit_cast<Floats>(bit_cast<Words>(rounded) << 23);
  return x < kNegligible ? Floats{} : power;
}

/// The scale as a product of two factors. The second is positive, so it can wait until the maximum
/// has been subtracted: huge scores cannot overflow then, and masked ones stay -inf.
struct Scale {
  float of_queries;
  double of_scores;

  static Scale split(double scale) {
    constexpr double kTiny = 1e-30;
    if (scale > kTiny) return {.of_queries = 1, .of_scores = scale};
    if (scale < -kTiny) return {.of_queries = -1, .of_scores = -scale};
    return {.of_queries = static_cast<float>(scale / kTiny), .of_scores = kTiny};
  }

  /// Rounds as the log-sum-exp does, so that a score which dominates its row meets it exactly.
  [[nodiscard]] Floats logits(Floats scores) const {
    return __builtin_convertvector(__builtin_convertvector(scores, Doubles) * of_scores, Floats);
  }
};

/// exp(logit - lse), but at most 1, which rounding or an overflow could otherwise exceed by far.
inline Floats weight_under(Floats logit, Floats lse) {
  return exp2(logit >= lse ? Floats{} : (logit - lse) * std::numbers::log2e_v<float>);
}

/// A softmax in each lane, fed a tile of scores at a time.
class OnlineSoftmax {
 public:
  OnlineSoftmax() = default;
  explicit OnlineSoftmax(const Scale& scale)
      : to_exponent_(static_cast<float>(scale.of_scores * std::numbers::log2e)) {}

  /// Call with a tile's largest score before weighing it. Returns the factor by which everything
  /// summed under the old maximum must shrink.
  Floats raise_max(Floats tile_max) {
    const Floats old_max = max_;
    max_ = max(tile_max, old_max);
    const Floats shrink = weight(old_max);
    total_ *= shrink;
    return shrink;
  }

  [[nodiscard]] Floats weight(Floats score) const { return exp2((score - max_) * to_exponent_); }

  void add(Floats weights) { total_ += weights; }

  /// Joins lanes that have been given the same maxima into one softmax.
  void join_lanes() { total_ = broadcast(sum_of_lanes(total_)); }

  void copy_first_lane() { total_ = broadcast(total_[0]); }

  /// Turns a weighted sum into a mean. A lane that saw no key gives 0.
  [[nodiscard]] Floats normalized(Floats sum) const {
    return total_ == 0 ? Floats{} : sum / total_;
  }

  /// Ends a lane: adds the sink, which may be -inf, to its total, and returns its log-sum-exp.
  float close(int lane, float sink, const Scale& scale) {
    const double total = total_[lane];
    if (total == 0) return sink;
    const double peak = max_[lane] * scale.of_scores;
    if (sink == -kInfinity) return static_cast<float>(peak + __builtin_log(total));

    const double lead = sink - peak;
    const double with_sink = total + __builtin_exp(lead);
    total_[lane] = static_cast<float>(with_sink);
    return static_cast<float>(lead > 0 ? sink + __builtin_log1p(total * __builtin_exp(-lead))
                                       : peak + __builtin_log(with_sink));
  }

 private:
  Floats max_ = broadcast(-FLT_MAX);  // not -inf, which would turn a masked score into NaN
  Floats total_{};
  float to_exponent_ = 0;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
