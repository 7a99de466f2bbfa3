#pragma once

#include "device/attention/sequence_head.cuh"

namespace tileattn::device {

/// Some of the queries of one head of one sequence.
template <Element kElement, Variant kVariant>
struct QueryTile : SequenceHead<kElement, kVariant> {
  using SequenceHead<kElement, kVariant>::kPacked;

  QueryTile() = default;

  /// In a packed batch the index's block is a slot. A whole warp must then ask.
  __forceinline__ QueryTile(const ForwardProblem& problem, TileIndex index, int rows)
      : QueryTile(problem, index, rows, used_sequences<kVariant>(problem)) {}

  /// The same for one thread, unless the batch is packed and has a cache.
  __forceinline__ QueryTile(const ForwardProblem& problem, TileIndex index, int rows, int used)
      : first_query(index.block * rows) {
    this->batch = index.batch;
    this->head = index.head;
    Range query_rows{0, problem.whole.queries};
    if constexpr (kPacked && kVariant.paged) {
      first_query = find_long_request(problem, used, query_rows, index.block, rows);
    } else if constexpr (kPacked) {
      first_query = this->find_slot(problem, problem.ragged.query_starts, used, query_rows,
                                    index.block, rows);
    }
    if constexpr (kVariant.sinks) this->sink = this->read(problem.sinks);
    if (!this->is_in_batch(problem)) {
      this->own_sequence = {query_rows, {0, 0}, 0, {}};
      return;
    }
    this->set_head(problem, index.head);
    if constexpr (kVariant.batching != Batching::dense) {
      this->place(problem, query_rows, this->read_key_rows(problem, used));
    }
  }

  /// For one thread. The head and the first query are left to the caller. In a packed batch the
  /// rows before the first sequence are sequence -1, and those after the last are one more.
  static __forceinline__ QueryTile of_sequence(const ForwardProblem& problem, int batch, int used) {
    QueryTile tile;
    tile.batch = batch;
    const Range rows =
        kPacked ? rows_of_part(problem, used, batch + 1) : Range{0, problem.whole.queries};
    if (tile.is_in_batch(problem)) {
      tile.place(problem, rows, tile.read_key_rows(problem, used));
    } else {
      tile.own_sequence = {rows, {0, 0}, 0, {}};
    }
    return tile;
  }

  /// For a whole warp: the one query in that row of q. The head is left to the caller.
  static __forceinline__ QueryTile of_row(const ForwardProblem& problem, int batch, int row) {
    const int used = used_sequences<kVariant>(problem);
    if constexpr (kPacked) {
      const auto rows_of = [&](int part) {
        const auto [begin, end] = rows_of_part(problem, used, part);
        return end - begin;
      };
      batch = find_item(row, problem.ragged.batch_size + 2, rows_of).index - 1;
    }
    QueryTile tile = of_sequence(problem, batch, used);
    tile.first_query = row - tile.first_query_row();
    return tile;
  }

  /// Whether the decode kernel takes its sequence, if that kernel runs.
  [[nodiscard]] __forceinline__ bool is_decoded(const ForwardProblem& problem) const {
    return this->is_in_batch(problem) && this->own_sequence.queries <= problem.pages.most_decoded;
  }

  [[nodiscard]] __forceinline__ bool is_empty() const {
    return kPacked && first_query >= this->own_sequence.queries;
  }

  /// How many of the `slots` of a packed batch with a cache are not empty. They come first.
  static __forceinline__ int count_slots(const ForwardProblem& problem, int used, int slots,
                                         int rows) {
    const auto [part, start] = find_part(problem, used, slots, rows);
    return part < problem.ragged.batch_size + 2 ? slots : start;
  }

  /// For code that runs rarely, whose addresses would otherwise take registers from a main loop.
  [[nodiscard]] __forceinline__ QueryTile afresh() const {
    QueryTile copy = *this;
    copy.batch = ptx::afresh(this->batch);
    copy.head = ptx::afresh(this->head);
    copy.first_query = ptx::afresh(first_query);
    return copy;
  }

  int first_query;

 private:
  /// The parts of a packed batch are the rows before its requests, each request, and those after.
  static __forceinline__ Range rows_of_part(const ForwardProblem& problem, int used, int part) {
    const auto start_of = [&](int of_part, int least) {
      if (of_part > problem.ragged.batch_size + 1) return problem.whole.queries;
      return QueryTile::read_start(problem.ragged.query_starts, of_part - 1, used,
                                   {least, problem.whole.queries});
    };
    const int begin = part == 0 ? 0 : start_of(part, 0);
    return {begin, start_of(part + 1, begin)};
  }

  /// The requests that the decode kernel takes have no slots: they may be all of a large batch.
  static __forceinline__ Item find_part(const ForwardProblem& problem, int used, int slot,
                                        int rows) {
    return find_item(slot, problem.ragged.batch_size + 2, [&](int part) {
      const auto [begin, end] = rows_of_part(problem, used, part);
      const bool is_request = Range{0, problem.ragged.batch_size}.holds(part - 1);
      return is_request && end - begin <= problem.pages.most_decoded ? 0
                                                                     : ceil_div(end - begin, rows);
    });
  }

  /// Like find_slot.
  __forceinline__ int find_long_request(const ForwardProblem& problem, int used, Range& query_rows,
                                        int slot, int rows) {
    const auto [part, start] = find_part(problem, used, slot, rows);
    query_rows = rows_of_part(problem, used, part);
    this->batch = part - 1;
    return part < problem.ragged.batch_size + 2 ? (slot - start) * rows : 0;
  }
};

}  // namespace tileattn::device
