// The mergeable state of a softmax, by which attention over parts of a row's keys is combined.
//
// The decode and combine kernels divide such merges between them, and the bits must not depend on
// which did what. So every rounding is spelled out.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// The exponentials of some keys' logits add up to sum · exp(max). Kept apart from the max, the sum
/// is not lost beside a huge one.
struct SoftmaxState {
  /// The factors that merge two values whose states were merged.
  struct Rescale {
    float of_old;
    float of_new;

    __forceinline__ float operator()(float old_value, float new_value) const {
      return ptx::fma(of_new, new_value, ptx::multiply(of_old, old_value));
    }
  };

  /// A max may also be a score, which `unit` makes an exponent in base 2.
  __forceinline__ Rescale merge(SoftmaxState more, float unit = kLog2e) {
    const float highest = ptx::max(max, more.max);
    // The difference comes first: a huge max times log2(e) would overflow.
    const Rescale rescale{ptx::exp2((max - highest) * unit),
                          ptx::exp2((more.max - highest) * unit)};
    *this = {highest, rescale(sum, more.sum)};
    return rescale;
  }

  /// The same for keys whose max is no higher.
  __forceinline__ Rescale merge_lower(SoftmaxState more, float unit = kLog2e) {
    const Rescale rescale{1, ptx::exp2((more.max - max) * unit)};
    sum = rescale(sum, more.sum);
    return rescale;
  }

  [[nodiscard]] __forceinline__ float output_factor() const {
    return sum == 0 ? 0 : ptx::reciprocal(sum);
  }
  [[nodiscard]] __forceinline__ float lse() const { return ptx::fma(ptx::log2(sum), kLn2, max); }

  float max = kLowestFloat;  // finite, so that merging empty states makes no NaN
  float sum = 0;
};

/// A row of a KV split has `dim` values that are not normalised, their SoftmaxState, and in
/// training its RowSum::excess.
constexpr int split_state_at(int dim) { return kFloatBytes * dim; }
constexpr int split_excess_at(int dim) { return split_state_at(dim) + int{sizeof(SoftmaxState)}; }

/// The states of a warp's rows, with their unnormalised outputs.
template <class Output, int kLaneRows>
struct PartialOutput {
  __forceinline__ void merge(const PartialOutput& more) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const auto rescale = states[i].merge(more.states[i]);
#pragma unroll
      for (int j = 0; j < Output::kLaneColumns; ++j) {
        values(i, j) = rescale(values(i, j), more.values(i, j));
      }
    }
  }

  /// A sink is a key whose value is 0.
  __forceinline__ void add_sink(float sink) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) values.scale_row(i, states[i].merge({sink, 1}).of_old);
  }

  /// Makes the rows NaN, whatever is added to them.
  __forceinline__ void spoil() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) states[i].sum = as_float(kNanBits);
  }

  /// Writes the lane's part of its row i as a row of a KV split, which has `dim` values. Only the
  /// `columns` are checked against that.
  template <class Columns>
  __forceinline__ void store_row(int i, char* to, int dim, Columns columns, u32 own) const {
#pragma unroll
    for (int j = 0; j < Output::kLaneColumns; j += 2) {
      ptx::store_global_if(columns.holds(Output::column(j, 0)),
                           to + kFloatBytes * Output::column(j, own), bits_of(values(i, j)),
                           bits_of(values(i, j + 1)));
    }
    if (Output::column(0, own) == 0)
      ptx::store_global(to + split_state_at(dim), states[i].max, states[i].sum);
  }

  /// With a sum of 1, the values are the output and the max is the LSE.
  [[nodiscard]] __forceinline__ PartialOutput normalised() const {
    PartialOutput result = *this;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      result.values.scale_row(i, states[i].output_factor());
      result.states[i] = {states[i].lse(), 1};
    }
    return result;
  }

  Output values;
  SoftmaxState states[kLaneRows];
};

}  // namespace tileattn::device
