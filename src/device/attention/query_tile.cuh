#pragma once

#include "device/attention/sample_head.cuh"

namespace tileattn::device {

/// Some of the queries of one head of one sample.
template <Element kElement, Variant kVariant>
struct QueryTile : SampleHead<kElement, kVariant> {
  using SampleHead<kElement, kVariant>::kPacked;

  QueryTile() = default;

  /// In a packed batch the index's block is a slot.
  __forceinline__ QueryTile(const ForwardProblem& problem, TileIndex index, int rows)
      : first_query(index.block * rows) {
    this->sample = index.sample;
    this->head = index.head;
    Range query_rows{0, problem.whole.queries};
    if constexpr (kPacked) {
      first_query =
          this->find_slot(problem, problem.ragged.query_starts, query_rows, index.block, rows);
    }
    if constexpr (kVariant.sinks) this->sink = this->read(problem.sinks);
    if (!this->is_a_sample(problem)) {
      this->own_sequence = {query_rows, {0, 0}, 0, {}};
      return;
    }
    if (kVariant.paged && kPacked &&
        query_rows.end - query_rows.begin <= problem.pages.most_decoded)
      return;  // empty
    this->turn_to(problem, index.head);
    if constexpr (kVariant.batching != Batching::dense) {
      this->place(problem, query_rows, this->read_key_rows(problem));
    }
  }

  [[nodiscard]] __forceinline__ bool is_empty() const {
    return kPacked && first_query >= this->own_sequence.queries;
  }

  int first_query;
};

}  // namespace tileattn::device
