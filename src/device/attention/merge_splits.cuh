// The merge of the KV splits of one row, or of a slice of its columns, by a warp or a part of one.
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

  const char* first;
  i64 stride;
  int count;
  int dim;
};

/// The lanes that merge a slice. They lie across its columns first, and then across its splits, so
/// a narrow slice needs fewer rounds of loads.
struct SliceLanes {
  int columns_log2;
  int all_log2 = 5;
};

/// A lane's part of the merged row: kChunks times four columns, which are not normalised.
///
/// kInOrder merges the splits one by one, as batch invariance asks. The lanes then lie across the
/// columns only.
template <int kChunks, bool kInOrder>
struct MergedSlice {
  static constexpr int kColumns = 4 * kChunks;

  template <int kAtOnce>
  static __forceinline__ MergedSlice of(const SplitRows& rows, SliceLanes lanes, int slice,
                                        float unit) {
    const int across = 1 << lanes.columns_log2;
    const int rank = static_cast<int>(lane()) & ((1 << lanes.all_log2) - 1);
    const int first_split = rank >> lanes.columns_log2;
    const int stride = 1 << (lanes.all_log2 - lanes.columns_log2);
    MergedSlice all{.first_column = 4 * (slice * kChunks * across + (rank & (across - 1))),
                    .chunk_columns = 4 * across,
                    .writes = first_split == 0};
#pragma unroll 1
    for (int split = first_split; split < rows.count; split += kAtOnce * stride) {
      SoftmaxState states[kAtOnce];
      Chunk values[kAtOnce][kChunks];
      SoftmaxState highest;
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        states[n] = rows.state_of(split + n * stride);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          values[n][chunk] =
              ptx::load_global(rows.row_of(split + n * stride) +
                               kFloatBytes * min_of(all.column(chunk), rows.dim - 4));
        }
        highest.max = ptx::max(highest.max, states[n].max);
      }
      if constexpr (!kInOrder) all.add(all.state.merge(highest, unit), [](int) { return 0.0F; });
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        all.add(
            kInOrder ? all.state.merge(states[n], unit) : all.state.merge_lower(states[n], unit),
            [&](int j) { return as_float(values[n][j / 4].pairs[j % 4]); });
      }
    }
#pragma unroll 1
    for (int bit = across; !kInOrder && bit < 1 << lanes.all_log2; bit *= 2) {
      const auto other = [bit](float own) { return ptx::shuffle_xor(own, bit); };
      const auto rescale = all.state.merge({other(all.state.max), other(all.state.sum)}, unit);
      all.add(rescale, [&](int j) { return other(all.values[j]); });
    }
    return all;
  }

  /// The first of the chunk's four.
  [[nodiscard]] __forceinline__ int column(int chunk) const {
    return first_column + chunk * chunk_columns;
  }

  /// Normalises the values.
  __forceinline__ RowResult finish(float unit, float sink, float gain) {
    const RowResult row = RowResult::of<true>(state, unit, sink, gain);
#pragma unroll
    for (float& value : values) value = ptx::multiply(value, row.factor);
    return row;
  }

  template <Element kElement>
  __forceinline__ void store(char* row, int dim) const {
#pragma unroll
    for (int j = 0; j < kColumns; j += 4) {
      ptx::store_global_if(writes && column(j / 4) < dim, row + bytes_of(kElement, column(j / 4)),
                           ptx::pack<kElement>(values[j], values[j + 1]),
                           ptx::pack<kElement>(values[j + 2], values[j + 3]));
    }
  }

  template <class Values>
  __forceinline__ void add(SoftmaxState::Rescale rescale, Values value_of) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) values[j] = rescale(values[j], value_of(j));
  }

  int first_column;
  int chunk_columns;  ///< from one chunk to the next
  bool writes;        ///< of the lanes that have the same columns
  SoftmaxState state = {};
  float values[kColumns] = {};
};

}  // namespace tileattn::device
