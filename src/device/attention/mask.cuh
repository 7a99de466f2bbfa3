// Hiding the keys that lie outside a sequence, after a query's position or before its window.
#pragma once

#include "device/shared/sequence.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// The queries of a block of scores whose rows are one head's.
template <class Scores>
struct ConsecutiveQueries {
  [[nodiscard]] __forceinline__ int query_of(int row) const { return first + row; }
  [[nodiscard]] __forceinline__ Range queries() const { return {first, first + Scores::kRows}; }

  int first;
};

/// Sets the scores of hidden keys to -inf, whatever they held, within some of the columns.
template <Variant kVariant, class Scores, class Rows>
__forceinline__ void mask_columns(Scores& scores, const Sequence& sequence, const Rows& rows,
                                  int first_key, Range columns) {
  const u32 own = lane_afresh();
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    // Counted from the lane's first column, which leaves a constant on the other side.
    const Range seen = sequence.seen_by<kVariant>(rows.query_of(Scores::row(i, own)))
                           .from(first_key + Scores::column(0, own));
#pragma unroll
    for (int j = columns.begin / 4; j < columns.end / 4; ++j) {
      const int column = Scores::column(j, 0);
      if (column >= seen.end || (kVariant.windowed && column < seen.begin)) {
        scores(i, j) = -ptx::infinity();
      }
    }
  }
}

template <Variant kVariant, class Scores>
__forceinline__ void mask(Scores& scores, const Sequence& sequence, int first_query,
                          int first_key) {
  mask_columns<kVariant>(scores, sequence, ConsecutiveQueries<Scores>{first_query}, first_key,
                         {0, Scores::kColumns});
}

/// The same for transposed scores, of which a lane holds few keys. Queries that do not exist may be
/// left as they are.
template <Variant kVariant, class Held>
__forceinline__ void mask(Transposed<Held>& scores, const Sequence& sequence, int first_query,
                          int first_key) {
  using Scores = Transposed<Held>;
  const u32 own = lane_afresh();
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) {
    const int key = first_key + Scores::column(j, own);
    const bool exists = Range{0, sequence.keys}.holds(key);
    const Range seeing =
        sequence.seeing<kVariant>(exists ? key : 0).from(first_query + Scores::row(0, own));
    const int begin = exists ? seeing.begin : Scores::kRows;
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const int row = Scores::row(i, 0);
      if (row < begin || (kVariant.windowed && row >= seeing.end)) scores(i, j) = -ptx::infinity();
    }
  }
}

/// The same as the first, but only in the slices that an edge runs through. Returns the columns
/// that any of the warp's queries sees: the slices outside them are left as they were, and must not
/// be used.
template <Variant kVariant, class Scores, class Rows>
__forceinline__ Range mask_edges(Scores& scores, const Sequence& sequence, const Rows& rows,
                                 int first_key) {
  const Range queries = rows.queries();
  const Range seen = sequence.seen_by_any<kVariant>(queries).from(first_key);
  const Range unmasked = sequence.seen_by_all<kVariant>(queries).from(first_key);
  Scores::for_each_slice([&](Range slice) {
    if (seen.meets(slice) && !unmasked.covers(slice)) {
      mask_columns<kVariant>(scores, sequence, rows, first_key, slice);
    }
  });
  return seen;
}

}  // namespace tileattn::device
