// A warp's merge of the KV splits of one row, or of a slice of its columns.
#pragma once

#include "device/attention/softmax_state.cuh"
#include "device/tile/number.cuh"

namespace tileattn::device {

struct SplitRows {
  /// Past the end the last split is repeated with a max of -inf: a branch would part the loads.
  [[nodiscard]] __forceinline__ const char* row_of(int split) const {
    return first + static_cast<u32>(min_of(split, count - 1)) * stride;
  }
  [[nodiscard]] __forceinline__ SoftmaxState state_of(int split) const {
    const u64 pair = ptx::load_bits<8>(row_of(split) + split_state_at(dim));
    return {split < count ? as_float(static_cast<u32>(pair)) : -ptx::infinity(),
            as_float(static_cast<u32>(pair >> 32))};
  }
  [[nodiscard]] __forceinline__ float excess_of(int split) const {
    return as_float(ptx::load_bits<4>(row_of(split) + split_excess_at(dim)));
  }

  const char* first;
  i64 stride;
  int count;
  int dim;
};

/// A lane's four columns of the merged row, which are not normalised.
template <bool kHasExcess = false>
struct MergedSlice {
  /// A slice takes 2^lanes_log2 lanes. The other lanes take other splits, so a narrow slice needs
  /// fewer rounds of loads. `unit` is that of SoftmaxState::merge().
  template <int kAtOnce>
  static __forceinline__ MergedSlice of(const SplitRows& rows, int lanes_log2, int slice,
                                        float unit = kLog2e) {
    const int lanes = 1 << lanes_log2;
    const int first_split = static_cast<int>(lane()) >> lanes_log2;
    const int stride = 32 >> lanes_log2;
    MergedSlice all{.column = 4 * (slice * lanes + (static_cast<int>(lane()) & (lanes - 1))),
                    .writes = first_split == 0};
#pragma unroll 1
    for (int split = first_split; split < rows.count; split += kAtOnce * stride) {
      SoftmaxState states[kAtOnce];
      Chunk values[kAtOnce];
      float excesses[kAtOnce] = {};
      SoftmaxState highest;
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        states[n] = rows.state_of(split + n * stride);
        values[n] = ptx::load_global(rows.row_of(split + n * stride) +
                                     kFloatBytes * min_of(all.column, rows.dim - 4));
        if constexpr (kHasExcess) excesses[n] = rows.excess_of(split + n * stride);
        highest.max = ptx::max(highest.max, states[n].max);
      }
      all.add(all.state.merge(highest, unit), 0, [](int) { return 0.0F; });
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        all.add(all.state.merge_lower(states[n], unit), excesses[n],
                [&](int j) { return as_float(values[n].pairs[j]); });
      }
    }
    for (int bit = lanes; bit < 32; bit *= 2) {
      const auto other = [bit](float own) { return ptx::shuffle_xor(own, bit); };
      const auto rescale = all.state.merge({other(all.state.max), other(all.state.sum)}, unit);
      all.add(rescale, kHasExcess ? other(all.excess) : 0,
              [&](int j) { return other(all.values[j]); });
    }
    return all;
  }

  __forceinline__ void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }

  template <Element kElement>
  __forceinline__ void store(char* row, int dim) const {
    ptx::store_global_if(writes && column < dim, row + bytes_of(kElement, column),
                         ptx::pack<kElement>(values[0], values[1]),
                         ptx::pack<kElement>(values[2], values[3]));
  }

  template <class Values>
  __forceinline__ void add(SoftmaxState::Rescale rescale, float more_excess, Values value_of) {
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] = rescale(values[j], value_of(j));
    if constexpr (kHasExcess) excess = rescale(excess, more_excess);
  }

  int column;   ///< the first
  bool writes;  ///< of the lanes that have the same columns
  SoftmaxState state = {};
  float values[4] = {};
  float excess = 0;
};

}  // namespace tileattn::device
