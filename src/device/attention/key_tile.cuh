#pragma once

#include "device/attention/sequence_head.cuh"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::device {

/// Some of the keys of one KV head of one sequence. Its `head` is the first query head of its dK/dV
/// split.
template <Element kElement, Variant kVariant>
struct KeyTile : SequenceHead<kElement, kVariant> {
  using SequenceHead<kElement, kVariant>::kPacked;

  KeyTile() = default;

  /// The index's head is a split. In a packed batch its block is a slot, and `used` is that of
  /// used_sequences().
  __forceinline__ KeyTile(const BackwardProblem& backward, TileIndex index, int rows, int used)
      : split(index.head), first_key(index.block * rows) {
    const ForwardProblem& problem = backward.forward;
    const Raggedness& ragged = problem.ragged;
    this->batch = index.batch;
    this->head = backward.splits.query_parts.divide(split).quotient * backward.splits.query_heads;
    Range query_rows{0, problem.whole.queries};
    Range key_rows{0, problem.whole.keys};
    if constexpr (kPacked) {
      first_key = this->find_slot(problem, ragged.key_starts, used, key_rows, index.block, rows);
      if (!this->is_in_batch(problem)) return;
      query_rows = this->read_query_rows(problem, used);
    } else if constexpr (kVariant.batching == Batching::ranged) {
      key_rows = this->read_key_rows(problem, used);
    }
    if constexpr (kVariant.batching != Batching::dense) this->place(problem, query_rows, key_rows);
  }

  [[nodiscard]] __forceinline__ bool is_empty() const {
    return kVariant.batching != Batching::dense && first_key >= this->own_sequence.keys;
  }

  /// The same for one of the split's query heads, counted from the tile's own.
  [[nodiscard]] __forceinline__ KeyTile for_head(const ForwardProblem& problem, int index) const {
    KeyTile other = *this;
    other.set_head(problem, this->head + index);
    return other;
  }

  int split;  ///< counted over all KV heads
  int first_key;
};

}  // namespace tileattn::device
