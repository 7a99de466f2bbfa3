// From what the forward pass left of one query to what the backward pass needs of it.
#pragma once

#include "device/attention/softmax_state.cuh"

namespace tileattn::device {

struct SavedRow {
  /// Up to here, rounding the LSE in base 2 changes P by less than fp16 would.
  static constexpr float kLargestPlainLse = 1024;

  [[nodiscard]] __forceinline__ bool is_void() const { return lse == -ptx::infinity(); }
  [[nodiscard]] __forceinline__ bool is_huge() const {
    return !is_void() && ptx::abs(lse) > kLargestPlainLse;
  }

  float lse;
  float d_lse;
  RowSum keys;
};

/// dO · O, without the residuals and with them.
struct OutputProducts {
  float rounded;
  float unrounded;
};

/// A row's numbers in RowStats and RareRowStats.
class RowTerms {
 public:
  /// A head without a sink has one of -inf.
  __forceinline__ RowTerms(const SavedRow& row, float unit, float sink)
      : row_(row),
        fractions_(row.keys, unit, sink),
        is_merged_(!is_same_lse(fractions_.lse(), row.lse)),
        log2_fraction_(is_merged_ ? (fractions_.lse() - row.lse) * kLog2e : 0) {}

  [[nodiscard]] __forceinline__ float max() const { return row_.is_huge() ? row_.keys.max : 0; }

  [[nodiscard]] __forceinline__ float shift() const {
    if (row_.is_void() || (row_.is_huge() && row_.keys.sum == 0)) return -ptx::infinity();
    if (!row_.is_huge()) return -row_.lse * kLog2e;
    return ptx::log2(fractions_.of_keys()) - ptx::log2(row_.keys.sum) + log2_fraction_;
  }

  /// dO · O. After a merge the call's residuals are not the output's.
  [[nodiscard]] __forceinline__ float product(OutputProducts products) const {
    return is_merged_ ? products.rounded : products.unrounded;
  }

  /// Whether probabilities that add up to `sum` are those of all keys that made the output. The LSE
  /// alone cannot tell, because ring attention merges the saved sums too.
  [[nodiscard]] __forceinline__ bool has_all_keys(float sum) const {
    const float rounding = 0x1p-17F + (row_.is_huge() ? 0 : 2 * kLseRounding * ptx::abs(row_.lse));
    const float expected = fractions_.of_keys();
    return row_.is_void() || (!is_merged_ && ptx::abs(sum - expected) <= rounding * expected);
  }

  /// dO · O from the sums of P dP and of P, if has_all_keys(). Dividing by the second cancels the
  /// rounding of the LSE, which all of the row's P share.
  [[nodiscard]] __forceinline__ float product(float sum_of_p_dp, float sum) const {
    return sum == 0 ? 0 : sum_of_p_dp * (fractions_.of_keys() * ptx::reciprocal(sum));
  }

  [[nodiscard]] __forceinline__ float delta(float product) const {
    return row_.is_void() ? 0 : product - row_.d_lse;
  }

  [[nodiscard]] __forceinline__ float d_sink(float delta) const {
    return row_.is_void() ? 0 : -fractions_.of_sink() * ptx::exp2(log2_fraction_) * delta;
  }

  /// The sum of dS over all keys, which without a sink is dLSE. Adding it up would leave the
  /// rounding error of delta, where all else cancels. NaN after a merge.
  [[nodiscard]] __forceinline__ float d_s_sum(float product) const {
    const float sum = fractions_.of_keys() * row_.d_lse + fractions_.of_sink() * product;
    return row_.is_void() ? 0 : is_merged_ ? as_float(kNanBits) : sum;
  }

 private:
  static __forceinline__ bool is_same_lse(float own, float given) {
    return ptx::abs(own - given) <= 0x1p-14F + kLseRounding * ptx::abs(given);
  }

  SavedRow row_;
  SinkFractions fractions_;
  bool is_merged_;
  float log2_fraction_;  // of the call's own keys and sink, in a merge
};

}  // namespace tileattn::device
