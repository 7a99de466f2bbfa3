// From a tile's place in the schedule to all that is known of it before its first block of keys.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/shared/forward_arguments.hpp"

namespace tileattn::device {

/// Some of the queries of one head of one sample.
template <Element kElement, Variant kVariant>
struct QueryTile {
  static constexpr bool kPacked = kVariant.batching == Batching::packed;

  QueryTile() = default;

  /// In a packed batch the index's block is a slot. Each sequence has one slot more than it spans
  /// boundaries of tiles, so a slot may be left without a query.
  __forceinline__ QueryTile(const ForwardProblem& problem, TileIndex index, int rows)
      : sample(index.sample), head(index.head), first_query(index.block * rows) {
    const Sequence& whole = problem.whole;
    Range query_rows{0, whole.queries};
    if constexpr (kPacked) query_rows = find_slot(problem, index.block, rows);
    if constexpr (kVariant.sinks) sink = read(problem.sinks);
    if (kPacked && !Range{0, problem.ragged.samples}.holds(sample)) {
      own_sequence = {query_rows, {0, 0}, 0, {}};
      return;
    }
    if constexpr (kVariant.alibi) slope = read(problem.slopes) / problem.scaling.unit;
    if constexpr (kVariant.batching != Batching::dense) place(problem, query_rows);
  }

  [[nodiscard]] __forceinline__ const Sequence& sequence(const ForwardProblem& problem) const {
    return kVariant.batching == Batching::dense ? problem.whole : own_sequence;
  }

  /// The rows of the tensors at which the sample's queries and keys begin.
  [[nodiscard]] __forceinline__ int first_query_row() const {
    return kPacked ? own_sequence.first_query_row : 0;
  }
  [[nodiscard]] __forceinline__ int first_key_row() const {
    return kVariant.batching == Batching::dense ? 0 : own_sequence.first_key_row;
  }

  [[nodiscard]] __forceinline__ bool is_empty() const {
    return kPacked && first_query >= own_sequence.queries;
  }

  int sample;
  int head;
  int first_query;
  float slope = 0;  ///< in the unit of the scores
  float sink = 0;
  Sequence own_sequence{};

 private:
  static constexpr int kLargestOffset = 1 << 30;

  static __forceinline__ int read(const PerSample& numbers, int index, int least, int most) {
    const char* address = numbers.data + index * numbers.stride;
    const i64 number = numbers.is_64_bit ? static_cast<i64>(ptx::load_bits<8>(address))
                                         : static_cast<int>(ptx::load_bits<4>(address));
    return static_cast<int>(clamp<i64>(number, least, most));
  }

  [[nodiscard]] __forceinline__ float read(const PerHead& numbers) const {
    const char* address =
        numbers.data + sample * numbers.sample_stride + head * numbers.head_stride;
    return numbers.is_fp32 ? as_float(ptx::load_bits<4>(address))
                           : ptx::unpack<kElement>(ptx::load_bits<2>(address), 0);
  }

  /// The rows before the first sequence are sample -1, and those after the last are one more.
  __forceinline__ Range find_slot(const ForwardProblem& problem, int slot, int rows) {
    Range samples{-1, problem.ragged.samples + 1};
    Range query_rows{0, problem.whole.queries};
    while (samples.end - samples.begin > 1) {
      const int middle = samples.begin + (samples.end - samples.begin) / 2;
      const int row = read(problem.ragged.query_starts, middle, query_rows.begin, query_rows.end);
      if (row / rows + middle + 1 <= slot) {
        samples.begin = middle;
        query_rows.begin = row;
      } else {
        samples.end = middle;
        query_rows.end = row;
      }
    }
    sample = samples.begin;
    first_query = (slot - (query_rows.begin / rows + sample + 1)) * rows;
    return query_rows;
  }

  __forceinline__ void place(const ForwardProblem& problem, Range query_rows) {
    const Raggedness& ragged = problem.ragged;
    Range key_rows{0, problem.whole.keys};
    if (kPacked || ragged.key_starts.data != nullptr) {
      key_rows.begin = read(ragged.key_starts, sample, 0, key_rows.end);
      key_rows.end = read(ragged.key_ends, sample, key_rows.begin, key_rows.end);
    }
    i64 offset = problem.whole.offset;
    if (ragged.offsets.data != nullptr) {
      offset = read(ragged.offsets, sample, -kLargestOffset, kLargestOffset);
    } else if (kPacked && !ragged.shares_offset) {
      offset = (key_rows.end - key_rows.begin) - (query_rows.end - query_rows.begin);
    }
    // A range of keys moves no position, but here the keys are numbered from its start.
    own_sequence = {query_rows, key_rows, offset - (kPacked ? 0 : key_rows.begin), ragged.reach};
  }
};

}  // namespace tileattn::device
