// The mergeable state of a softmax, by which attention over parts of a row's keys is combined, and
// the end of a row.
//
// Several kernels divide this work between them, and the bits must not depend on which did what. So
// every rounding is spelled out.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/shared/saved.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// P is scaled up to fill the range of e4m3, and the output keeps that factor until its end.
constexpr int log2_of_largest_p(Element element) { return element == Element::e4m3 ? 8 : 0; }
constexpr float largest_p(Element element) {
  return static_cast<float>(1 << log2_of_largest_p(element));
}

/// The exponentials of some keys' logits add up to sum · exp2(max · unit), where `unit` makes a
/// score an exponent. Kept apart from the max, the sum is not lost beside a huge one.
struct SoftmaxState {
  /// The factors that merge two values whose states were merged.
  struct Rescale {
    float of_old;
    float of_new;

    __forceinline__ float operator()(float old_value, float new_value) const {
      return ptx::fma(of_new, new_value, ptx::multiply(of_old, old_value));
    }
  };

  __forceinline__ Rescale merge(SoftmaxState more, float unit) {
    const float highest = ptx::max(max, more.max);
    // The difference comes first: a huge max times the unit would overflow.
    const Rescale rescale{ptx::exp2((max - highest) * unit),
                          ptx::exp2((more.max - highest) * unit)};
    *this = {highest, rescale(sum, more.sum)};
    return rescale;
  }

  /// The same for keys whose max is no higher.
  __forceinline__ Rescale merge_lower(SoftmaxState more, float unit) {
    const Rescale rescale{1, ptx::exp2((more.max - max) * unit)};
    sum = rescale(sum, more.sum);
    return rescale;
  }

  float max = kLowestFloat;  // finite, so that merging empty states makes no NaN
  float sum = 0;
};

/// How a row's probability divides between its keys and its sink.
class SinkFractions {
 public:
  /// The keys' lead is taken from the maximum, since a huge LSE has lost the sum.
  __forceinline__ SinkFractions(RowSum keys, float unit, float sink)
      : lead_(keys.sum == 0 ? -ptx::infinity() : ptx::fma(keys.max, unit, -sink) + ln(keys.sum)),
        lesser_(ptx::exp2(-ptx::abs(lead_) * kLog2e)),
        lse_(ptx::max(lse_of(keys, unit), sink) + ln(1 + lesser_)) {}

  static __forceinline__ float ln(float x) { return ptx::multiply(ptx::log2(x), kLn2); }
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

/// What is known of a row once it has seen all its keys.
struct RowResult {
  /// `unit` makes a score a logit. A sink of -inf gives the same bits as none. A `gain` of NaN
  /// spoils the whole row.
  template <bool kHasSink>
  static __forceinline__ RowResult of(SoftmaxState state, float unit, float sink, float gain = 1) {
    const RowSum keys{state.max, gain == gain ? state.sum : gain};
    const float factor = keys.sum == 0 ? 0 : ptx::multiply(gain, ptx::reciprocal(keys.sum));
    if constexpr (!kHasSink) return {SinkFractions::lse_of(keys, unit), keys, factor};
    const SinkFractions fractions(keys, unit, sink);
    return {fractions.lse(), keys, ptx::multiply(factor, fractions.of_keys())};
  }

  /// The largest logit, unless the row was flat. The logarithm is -inf for a row that saw no key,
  /// and NaN for one that is spoilt.
  [[nodiscard]] __forceinline__ float max_score(float unit) const {
    return keys.sum > 0 ? ptx::multiply(keys.max, unit) : SinkFractions::ln(keys.sum);
  }

  float lse;
  RowSum keys;
  float factor;  ///< that normalises the output
};

/// A row of a KV split has `dim` values that are not normalised, and then their SoftmaxState.
constexpr int split_state_at(int dim) { return kFloatBytes * dim; }

/// The states of a warp's rows, with their unnormalised outputs.
template <class Output, int kLaneRows>
struct alignas(kChunkBytes) PartialOutput {
  __forceinline__ void merge(const PartialOutput& more, float unit) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const auto rescale = states[i].merge(more.states[i], unit);
#pragma unroll
      for (int j = 0; j < Output::kLaneColumns; ++j) {
        values(i, j) = rescale(values(i, j), more.values(i, j));
      }
    }
  }

  /// Makes the rows NaN, whatever is added to them.
  __forceinline__ void spoil() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) states[i].sum = as_float(kNanBits);
  }

  /// Writes the lane's part of its row i as a row of a KV split, which has `dim` values. Only the
  /// `columns` are checked against that. A wide row leaves registers for only one address.
  template <bool kIsWide = false, class Columns>
  __forceinline__ void store_row(int i, char* to, int dim, Columns columns, u32 own,
                                 int first_column = 0) const {
    char* first = to + kFloatBytes * first_column;
    if constexpr (kIsWide)
      first = ptx::opaque(to + kFloatBytes * (first_column + Output::column(0, own)));
#pragma unroll
    for (int j = 0; j < Output::kLaneColumns; j += 2) {
      ptx::store_global_if(columns.holds(first_column + Output::column(j, 0)),
                           first + kFloatBytes * Output::column(j, kIsWide ? 0 : own),
                           bits_of(values(i, j)), bits_of(values(i, j + 1)));
    }
    if (first_column + Output::column(0, own) == 0)
      ptx::store_global(to + split_state_at(dim), states[i].max, states[i].sum);
  }

  Output values;
  SoftmaxState states[kLaneRows];
};

}  // namespace tileattn::device
