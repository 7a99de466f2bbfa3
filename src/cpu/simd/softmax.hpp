#pragma once

#include <cfloat>
#include <numbers>

#include "cpu/simd/vector.hpp"
#include "device/shared/saved.hpp"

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

  [[nodiscard]] float to_exponent() const {
    return static_cast<float>(of_scores * std::numbers::log2e);
  }
};

/// How a row's probability divides between its keys and its sink, which may be -inf.
struct SinkSplit {
  SinkSplit(device::RowSum keys, float sink, const Scale& scale) {
    if (keys.sum == 0) {
      lse = sink;
      of_keys = 0;
      of_sink = 1;
      return;
    }
    const double peak = keys.max * scale.of_scores;
    const double log_sum = __builtin_log(keys.sum);
    lse = peak + log_sum;
    if (sink == -kInfinity) return;
    const double lead = (peak - sink) + log_sum;  // a huge LSE has lost the sum
    const double lesser = __builtin_exp(-__builtin_fabs(lead));
    lse = max<double>(sink, lse) + __builtin_log1p(lesser);
    of_keys = (lead < 0 ? lesser : 1) / (1 + lesser);
    of_sink = (lead < 0 ? 1 : lesser) / (1 + lesser);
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

  [[nodiscard]] device::RowSum row_sum(int lane) const { return {max_[lane], total_[lane]}; }

  /// Ends a lane: adds the sink, which may be -inf, to its total, and returns its log-sum-exp.
  float close(int lane, float sink, const Scale& scale) {
    const SinkSplit split(row_sum(lane), sink, scale);
    if (total_[lane] != 0) total_[lane] = static_cast<float>(total_[lane] / split.of_keys);
    return static_cast<float>(split.lse);
  }

 private:
  Floats max_ = broadcast(-FLT_MAX);  // not -inf, which would turn a masked score into NaN
  Floats total_{};
  float to_exponent_ = 0;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
