// How a warp gets at the RowStats of its block of scores.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/shared/backward_arguments.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// A number for each of the lane's rows i and i + 1.
struct RowPair {
  float of[2];
};

inline constexpr int kDeltasOffset = RowStats::kRows * sizeof(float);
inline constexpr int kWithMaximaOffset = 2 * kDeltasOffset;

/// Given the place of the maximum of the lane's row 0, f(i) reads those of its rows i and i + 1.
template <class Scores>
__forceinline__ auto maxima_from(const char* place) {
  return [first = ptx::opaque(place)](int i) {
    RowPair pair;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int row = Scores::row(i + n, 0);
      pair.of[n] = as_float(ptx::load_bits<4>(first + row / RowStats::kRows * sizeof(RareRowStats) +
                                              row % RowStats::kRows * sizeof(float)));
    }
    return pair;
  };
}

/// For a warp that keeps its queries, which lie within one record.
template <class Scores>
class StatsInRegisters {
 public:
  /// `row` counts from the record's first, and may lie in a later record.
  __forceinline__ StatsInRegisters(const StatsTable& table, u32 record, u32 row) {
    const char* own = table.at(record + row / RowStats::kRows);
    const u32 with_maxima = ptx::load_bits<4>(own + kWithMaximaOffset);
    place_ = ptx::broadcast(with_maxima * kParts + row % RowStats::kRows / 16);
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const char* shift = own + (row % RowStats::kRows + Scores::row(i)) * sizeof(float);
      shifts_[i / 2].of[i % 2] = as_float(ptx::load_bits<4>(shift));
      deltas_[i / 2].of[i % 2] = as_float(ptx::load_bits<4>(shift + kDeltasOffset));
    }
  }

  [[nodiscard]] __forceinline__ RowPair shifts(int i) const { return shifts_[i / 2]; }
  [[nodiscard]] __forceinline__ RowPair deltas(int i) const { return deltas_[i / 2]; }
  [[nodiscard]] __forceinline__ bool has_maxima() const { return place_ >= kParts; }
  [[nodiscard]] __forceinline__ auto maxima(const StatsTable& table) const {
    return maxima_from<Scores>(
        table.maximum(place_ / kParts - 1, place_ % kParts * 16 + Scores::row(0, lane_afresh())));
  }

 private:
  static constexpr u32 kParts = RowStats::kRows / 16;

  RowPair shifts_[Scores::kLaneRows / 2];
  RowPair deltas_[Scores::kLaneRows / 2];
  u32 place_;  // with_maxima and the warp's part of the record, in one register
};

/// For a warp that keeps its keys, and so holds its scores transposed.
template <class Scores>
class StatsInShared {
 public:
  /// A block of less than a record may begin at a `row` of it.
  explicit __forceinline__ StatsInShared(u32 records, int row = 0)
      : records_(records), row_(row), own_(records + (row + Scores::row(0)) * sizeof(float)) {}

  [[nodiscard]] __forceinline__ RowPair shifts(int i) const { return read(i, 0); }
  [[nodiscard]] __forceinline__ RowPair deltas(int i) const { return read(i, kDeltasOffset); }

  [[nodiscard]] __forceinline__ bool has_maxima() const { return with_maxima() != 0; }
  [[nodiscard]] __forceinline__ auto maxima(const StatsTable& table) const {
    return maxima_from<Scores>(
        table.maximum(with_maxima() - 1, row_ + Scores::row(0, lane_afresh())));
  }

 private:
  [[nodiscard]] __forceinline__ u32 with_maxima() const {
    u32 word;
    ptx::load_shared(records_ + kWithMaximaOffset, word);
    return word;
  }

  [[nodiscard]] __forceinline__ RowPair read(int i, int offset) const {
    const int row = Scores::row(i, 0);
    RowPair pair;
    ptx::load_shared(own_ + row / RowStats::kRows * sizeof(RowStats) +
                         row % RowStats::kRows * sizeof(float) + offset,
                     pair.of[0], pair.of[1]);
    return pair;
  }

  u32 records_;
  int row_;
  u32 own_;
};

/// Reads the flag and the first kRows shifts at once. A load that follows a wgmma waits behind it.
template <class Scores, int kRows>
class PrefetchedStats : public StatsInShared<Scores> {
  using Base = StatsInShared<Scores>;

 public:
  explicit __forceinline__ PrefetchedStats(const Base& stats)
      : Base(stats), has_maxima_(stats.has_maxima()) {
#pragma unroll
    for (int i = 0; i < kRows; i += 2) shifts_[i / 2] = stats.shifts(i);
  }

  [[nodiscard]] __forceinline__ RowPair shifts(int i) const {
    return i < kRows ? shifts_[i / 2] : Base::shifts(i);
  }
  [[nodiscard]] __forceinline__ bool has_maxima() const { return has_maxima_; }

 private:
  bool has_maxima_;
  RowPair shifts_[Scores::kLaneRows / 2];
};

/// Calls f(i, j, number) for each of the lane's scores. read(i) gives a RowPair of the numbers.
template <class Scores, class Read, class F>
__forceinline__ void with_row_numbers(Read read, F f) {
#pragma unroll
  for (int pair = 0; pair < Scores::kLaneRows; pair += 2) {
    const RowPair numbers = read(pair);
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      f(pair, j, numbers.of[0]);
      f(pair + 1, j, numbers.of[1]);
    }
  }
}

}  // namespace tileattn::device
