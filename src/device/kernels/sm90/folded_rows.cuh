#pragma once

#include "device/shared/folding.hpp"
#include "device/shared/tensor.hpp"

namespace tileattn::device::hopper {

/// The 16 rows that a warp has of a folded tile. They may go on from one head into the next ones.
/// Heads count from that of the first row.
struct FoldedRows {
  static constexpr int kRows = 16;

  [[nodiscard]] __forceinline__ int head_of(int row) const { return place_of(row).head; }
  [[nodiscard]] __forceinline__ int query_of(int row) const {
    return first_query + place_of(row).query;
  }

  /// No row's query lies outside these.
  [[nodiscard]] __forceinline__ Range queries() const {
    const bool wraps = first_row + kRows > folding.queries.value();
    return wraps ? Range{first_query, first_query + folding.queries.value()}
                 : Range{first_query + first_row, first_query + first_row + kRows};
  }

  /// Whether the row exists.
  [[nodiscard]] __forceinline__ bool holds(int row) const {
    return head_of(row) < heads && query_of(row) >= 0;
  }

  /// From the first row, in bytes.
  [[nodiscard]] __forceinline__ i64 offset(const Tensor<char>& tensor, int row) const {
    const auto [head, query] = place_of(row);
    return head * tensor.head_stride + (query - first_row) * tensor.row_stride;
  }

  const Folding& folding;
  int first_query;  ///< of the tile, which ends within its sequence but may begin before it
  int first_row;    ///< among those of its head
  int heads;        ///< that exist

 private:
  [[nodiscard]] __forceinline__ Folding::Place place_of(int row) const {
    return folding.place_of(first_row + row);
  }
};

}  // namespace tileattn::device::hopper
