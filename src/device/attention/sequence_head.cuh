// One head of one sequence: what is read of it from memory before its first block of scores.
#pragma once

#include "device/attention/packing.cuh"
#include "device/attention/scales.cuh"

namespace tileattn::device {

template <Element kElement>
__forceinline__ float read_of_head(const PerHead& numbers, int batch, int head) {
  const char* address = numbers.data + batch * numbers.batch_stride + head * numbers.head_stride;
  return load_number<kElement>(address, numbers.is_fp32);
}

/// For a kernel that serves calls with sinks and without. A head without one has -inf.
template <Element kElement>
__forceinline__ float read_sink(const ForwardProblem& problem, int batch, int head) {
  if (problem.sinks.data == nullptr) return -ptx::infinity();
  return read_of_head<kElement>(problem.sinks, batch, head);
}

template <Element kElement, Variant kVariant>
struct SequenceHead {
  static constexpr Variant kOwnVariant = kVariant;
  static constexpr bool kPacked = kVariant.batching == Batching::packed;
  static constexpr bool kPaged = kVariant.paged;
  /// Whether positions count from the sequence's first key. Those of a key_range do not.
  static constexpr bool kHasOwnKeys = kPacked || kPaged;

  [[nodiscard]] __forceinline__ const Sequence& sequence(const ForwardProblem& problem) const {
    return kVariant.batching == Batching::dense ? problem.whole : own_sequence;
  }

  /// The rows of the tensors at which the sequence's queries and keys begin.
  [[nodiscard]] __forceinline__ int first_query_row() const {
    return kPacked ? own_sequence.first_query_row : 0;
  }
  [[nodiscard]] __forceinline__ int first_key_row() const {
    constexpr bool kMayMove = kPaged ? kVariant.left_padded : kVariant.batching != Batching::dense;
    return kMayMove ? own_sequence.first_key_row : 0;
  }

  /// Packed tensors have one entry along the batch axis.
  [[nodiscard]] __forceinline__ int batch_entry() const { return kPacked ? 0 : batch; }

  [[nodiscard]] __forceinline__ int kv_head(const ForwardProblem& problem) const {
    return problem.group.divide(head).quotient;
  }

  /// Moves on to another head of the sequence.
  __forceinline__ void set_head(const ForwardProblem& problem, int other_head) {
    head = other_head;
    if constexpr (kVariant.alibi)
      slope = read(problem.slopes) / HeadScalars<kVariant>(problem, batch, head)->unit;
  }

  [[nodiscard]] __forceinline__ float read(const PerHead& numbers) const {
    return read_of_head<kElement>(numbers, batch, head);
  }

  /// False for the rows of packed tensors before the first sequence, and after the last.
  [[nodiscard]] __forceinline__ bool is_in_batch(const ForwardProblem& problem) const {
    return !kPacked || Range{0, problem.ragged.batch_size}.holds(batch);
  }

  int batch;
  int head;
  float slope = 0;  ///< in the unit of the scores
  float sink = 0;
  Sequence own_sequence{};

 protected:
  static __forceinline__ int read(const PerSequence& numbers, int index, int least, int most) {
    const char* address = numbers.data + index * numbers.stride;
    const i64 number = load_index<kVariant.peeks>(address, numbers.is_64_bit);
    return static_cast<int>(clamp<i64>(number, least, most));
  }

  /// The row at which a packed sequence begins. `used` is that of used_sequences().
  static __forceinline__ int read_start(const PerSequence& starts, int index, int used,
                                        Range rows) {
    return read(starts, min_of(index, used), rows.begin, rows.end);
  }

  /// Sets the sequence that a slot of a packed tensor belongs to, and narrows `rows` to its own.
  /// Each sequence has one slot more than it spans boundaries of tiles, so a slot may be left
  /// empty. The rows before the first sequence are sequence -1, and those after the last are one
  /// more. Returns the tile's first row within the sequence.
  __forceinline__ int find_slot(const ForwardProblem& problem, const PerSequence& starts, int used,
                                Range& rows, int slot, int tile_rows) {
    Range search{-1, problem.ragged.batch_size + 1};
    while (search.end - search.begin > 1) {
      const int middle = search.begin + (search.end - search.begin) / 2;
      const int row = read_start(starts, middle, used, rows);
      if (row / tile_rows + middle + 1 <= slot) {
        search.begin = middle;
        rows.begin = row;
      } else {
        search.end = middle;
        rows.end = row;
      }
    }
    batch = search.begin;
    return (slot - (rows.begin / tile_rows + batch + 1)) * tile_rows;
  }

  [[nodiscard]] __forceinline__ Range read_query_rows(const ForwardProblem& problem,
                                                      int used) const {
    const Range all{0, problem.whole.queries};
    return kPacked ? read_packed_rows(problem.ragged.query_starts, used, all) : all;
  }

  [[nodiscard]] __forceinline__ Range read_key_rows(const ForwardProblem& problem, int used) const {
    const Raggedness& ragged = problem.ragged;
    Range rows{0, problem.whole.keys};
    if constexpr (kVariant.paged) {
      rows.end = read(ragged.key_ends, batch, 0, rows.end);
      if constexpr (kVariant.left_padded) rows.begin = read(ragged.key_starts, batch, 0, rows.end);
    } else if constexpr (kPacked) {
      rows = read_packed_rows(ragged.key_starts, used, rows);
    } else if (ragged.key_starts.data != nullptr) {
      rows.begin = read(ragged.key_starts, batch, 0, rows.end);
      rows.end = read(ragged.key_ends, batch, rows.begin, rows.end);
    }
    return rows;
  }

  __forceinline__ void place(const ForwardProblem& problem, Range query_rows, Range key_rows) {
    const Raggedness& ragged = problem.ragged;
    i64 offset = problem.whole.offset;
    if (ragged.offsets.data != nullptr) {
      offset = read(ragged.offsets, batch, -kLargestOffset, kLargestOffset);
    } else if (kHasOwnKeys && !ragged.shares_offset) {
      offset = (key_rows.end - key_rows.begin) - (query_rows.end - query_rows.begin);
    }
    // A range of keys moves no position, but here the keys are numbered from its start.
    own_sequence = {query_rows, key_rows, offset - (kHasOwnKeys ? 0 : key_rows.begin),
                    ragged.reach};
  }

 private:
  static constexpr int kLargestOffset = 1 << 30;

  [[nodiscard]] __forceinline__ Range read_packed_rows(const PerSequence& starts, int used,
                                                       Range rows) const {
    rows.begin = read_start(starts, batch, used, rows);
    rows.end = read_start(starts, batch + 1, used, rows);
    return rows;
  }
};

}  // namespace tileattn::device
