// From a warp's accumulator to the output, the log-sum-exp and what the backward pass needs.
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/attention/residual.cuh"
#include "device/attention/softmax.cuh"
#include "device/tile/copy.cuh"

namespace tileattn::device {

/// Writes the residuals and the RowSums. The arguments are those of write_results().
template <Element kElement, class Output, class Rows, class Columns>
__forceinline__ void write_saved(const Output& output,
                                 const RowResult (&results)[Output::kLaneRows], const Saved& saved,
                                 int sample, int head, int first_row, Rows rows, Columns columns,
                                 int first_column) {
  const u32 own = lane_afresh();
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; ++i) {
    const bool exists = rows.holds(Output::row(i, own));
    const int row = first_row + Output::row(i, own);
    if (exists && first_column + Output::column(0, own) == 0) {
      ptx::store_global(saved.row_sums.at(sample, head, row), results[i].keys.max,
                        results[i].keys.sum);
    }
    char* const to =
        saved.residuals.at(sample, head, row) + first_column + own % 4 * sizeof(Residuals);
#pragma unroll
    for (int column = 0; column < Output::kColumns; column += kResidualColumns) {
      const auto [words] = residuals_of<kElement>(output, i, column / 4);
      if (exists && columns.holds(column)) {
        ptx::store_global(to + column, as_float(words[0]), as_float(words[1]));
      }
    }
  }
}

/// Writes `rows`, counted from `first_query`, and `columns`, counted from `first_column`.
///
/// The caller finishes the softmax: with that in here, the Ampere kernel spills more.
template <Element kElement, Variant kVariant, class Output, class Layout, class Rows, class Columns>
__forceinline__ void write_results(const Output& output,
                                   const RowResult (&results)[Output::kLaneRows],
                                   SharedTile<Layout> staging, const ForwardProblem& problem,
                                   const QueryTile<kElement, kVariant>& tile, int first_query,
                                   Rows rows, Columns columns, int first_column = 0) {
  const int first_row = tile.first_query_row() + first_query;
  if constexpr (kVariant.saves) {
    write_saved<kElement>(output, results, problem.saved, tile.sample, tile.head, first_row, rows,
                          columns, first_column);
  }
  const u32 own = lane_afresh();
  char* const corner = problem.out.at(tile.sample, tile.head, first_row) + 2 * first_column;
  write_tile<kElement>(output, staging, corner, problem.out.row_stride, rows, columns, own);

  if (problem.lse.data == nullptr || first_column + Output::column(0, own) != 0) return;
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; ++i) {
    const int row = Output::row(i, own);
    if (rows.holds(row)) {
      ptx::store_global(problem.lse.at(tile.sample, tile.head, first_row + row), results[i].lse);
    }
  }
}

}  // namespace tileattn::device
