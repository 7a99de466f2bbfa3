// From a warp's accumulator to the output, the log-sum-exp and what the backward pass needs.
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/attention/residual.cuh"
#include "device/attention/softmax.cuh"
#include "device/tile/copy.cuh"

namespace tileattn::device {

/// Writes `rows`, counted from `first_query`, and `columns`, counted from `first_column`.
///
/// The caller finishes the softmax: with that in here, the Ampere kernel spills more.
template <Element kElement, Variant kVariant, class Output, class Layout, class Rows, class Columns>
__forceinline__ void write_results(const Output& output,
                                   const RowResult (&results)[Output::kLaneRows],
                                   SharedTile<Layout> staging, const ForwardProblem& problem,
                                   const QueryTile<kElement, kVariant>& tile, int first_query,
                                   Rows rows, Columns columns, int first_column = 0) {
  const u32 own = lane_afresh();
  const int first_row = tile.first_query_row() + first_query;
  char* const corner = problem.out.at(tile.sample, tile.head, first_row) + 2 * first_column;
  write_tile<kElement>(output, staging, corner, problem.out.row_stride, rows, columns, own);

  const bool has_first_column = first_column + Output::column(0, own) == 0;
  const auto at = [&](const Tensor<char>& tensor, int i) {
    return tensor.at(tile.sample, tile.head, first_row + Output::row(i, own));
  };
  if (problem.lse.data != nullptr && has_first_column) {
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      if (rows.holds(Output::row(i, own))) ptx::store_global(at(problem.lse, i), results[i].lse);
    }
  }

  if (problem.saved.residuals.data == nullptr) return;
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; ++i) {
    if (!rows.holds(Output::row(i, own))) continue;
    char* const residuals =
        at(problem.saved.residuals, i) + first_column + own % 4 * sizeof(Residuals);
#pragma unroll
    for (int column = 0; column < Output::kColumns; column += kResidualColumns) {
      const auto [words] = residuals_of<kElement>(output, i, column / 4);
      if (columns.holds(column)) {
        ptx::store_global(residuals + column, as_float(words[0]), as_float(words[1]));
      }
    }
    if (has_first_column) {
      ptx::store_global(at(problem.saved.row_sums, i), results[i].keys.max, results[i].keys.sum);
    }
  }
}

}  // namespace tileattn::device
