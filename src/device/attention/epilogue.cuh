// From a warp's accumulator to the output and the log-sum-exp in global memory.
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/tile/copy.cuh"

namespace tileattn::device {

/// Writes `rows`, counted from `first_query`, and `columns`, counted from `first_column`.
///
/// The caller finishes the softmax: with that in here, the Ampere kernel spills more.
template <Element kElement, Variant kVariant, class Output, class Layout, class Rows, class Columns>
__forceinline__ void write_results(const Output& output, const float (&lse)[Output::kLaneRows],
                                   SharedTile<Layout> staging, const ForwardProblem& problem,
                                   const QueryTile<kElement, kVariant>& tile, int first_query,
                                   Rows rows, Columns columns, int first_column = 0) {
  const u32 own = lane_afresh();
  const int first_row = tile.first_query_row() + first_query;
  char* const corner = problem.out.at(tile.sample, tile.head, first_row) + 2 * first_column;
  write_tile<kElement>(output, staging, corner, problem.out.row_stride, rows, columns, own);

  if (problem.lse.data == nullptr || first_column + Output::column(0, own) != 0) return;
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; ++i) {
    const int row = Output::row(i, own);
    if (rows.holds(row)) {
      ptx::store_global(problem.lse.at(tile.sample, tile.head, first_row + row), lse[i]);
    }
  }
}

}  // namespace tileattn::device
