// From a warp's accumulators to global memory: the output, the LSE, what the backward pass needs,
// and the gradients.
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/attention/residual.cuh"
#include "device/attention/scales.cuh"
#include "device/attention/softmax.cuh"

#include "device/tile/copy.cuh"

namespace tileattn::device {

/// From the first of the `rows` to another, in bytes. Those of a folded tile know their own places.
template <class Rows>
__forceinline__ i64 offset_of_row(const Rows& rows, const Tensor<char>& tensor, int row) {
  if constexpr (requires { rows.offset(tensor, row); }) {
    return rows.offset(tensor, row);
  } else {
    return row * tensor.row_stride;
  }
}

/// `corner` is the place of the warp's first residual.
template <Element kElement, class Output, class Rows, class Columns>
__forceinline__ void write_residuals(const Output& output, const Tensor<char>& residuals,
                                     char* corner, Rows rows, Columns columns, u32 own) {
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; ++i) {
    char* const to =
        corner + offset_of_row(rows, residuals, Output::row(i, own)) + own % 4 * sizeof(Residuals);
#pragma unroll
    for (int column = 0; column < Output::kColumns; column += kResidualColumns) {
      const auto [words] = residuals_of<kElement>(output, i, column / 4);
      ptx::store_global_if(rows.holds(Output::row(i, own)) && columns.holds(column), to + column,
                           words[0], words[1]);
    }
  }
}

/// Writes `rows`, counted from `first_query`, and `columns`, counted from `first_column`.
template <Element kElement, Variant kVariant, class Output, class Layout, class Rows, class Columns>
__forceinline__ void write_output(const Output& output, SharedTile<Layout> staging,
                                  const ForwardProblem& problem,
                                  const QueryTile<kElement, kVariant>& tile, int first_query,
                                  Rows rows, Columns columns, int first_column, u32 own) {
  char* const corner = problem.out.at(tile.batch, tile.head, tile.first_query_row() + first_query) +
                       bytes_of(kElement, first_column);
  if constexpr (requires { rows.offset(problem.out, 0); }) {
    const auto find = [&](int row) {
      return FoundRow{rows.offset(problem.out, row), rows.holds(row)};
    };
    write_tile(output, staging, corner, 0, find, columns, own);
  } else {
    write_tile(output, staging, corner, problem.out.row_stride, rows, columns, own);
  }
}

/// The same with the LSE and what the backward pass needs. `staging` is the warp's own SharedTile,
/// or has a write() in place of write_output().
///
/// The caller finishes the softmax: with that in here, the Ampere kernel spills more.
template <Element kElement, Variant kVariant, class Output, class Staging, class Rows,
          class Columns>
__forceinline__ void write_results(const Output& output,
                                   const RowResult (&results)[Output::kLaneRows], Staging staging,
                                   const ForwardProblem& problem,
                                   const QueryTile<kElement, kVariant>& tile, int first_query,
                                   Rows rows, Columns columns, int first_column = 0) {
  const int first_row = tile.first_query_row() + first_query;
  const u32 own = lane_afresh();
  if constexpr (kVariant.saves) {
    const Tensor<char>& residuals = problem.saved.residuals;
    write_residuals<kElement>(output, residuals,
                              residuals.at(tile.batch, tile.head, first_row) + first_column, rows,
                              columns, own);
  }
  if constexpr (requires { staging.address; }) {
    write_output(output, staging, problem, tile, first_query, rows, columns, first_column, own);
  } else {
    staging.write(output, tile, first_query, rows, columns, own);
  }
  constexpr bool kOnlyLse = !kVariant.saves && !kVariant.max_scores;
  if ((kOnlyLse && problem.lse.data == nullptr) || first_column != 0) return;

  // Each lane of a quad takes another of its rows.
  static_assert(Output::kLaneRows <= 4);
  RowResult result = results[0];
#pragma unroll
  for (int i = 1; i < Output::kLaneRows; ++i) {
    const auto pick = [&](float& kept, float other) { kept = own % 4 == i ? other : kept; };
    pick(result.lse, results[i].lse);
    pick(result.keys.max, results[i].keys.max);
    pick(result.keys.sum, results[i].keys.sum);
  }
  const int row = Output::row(0, own) + 8 * static_cast<int>(own % 4);
  if (own % 4 >= Output::kLaneRows || !rows.holds(row)) return;
  const auto row_in = [&](const Tensor<char>& tensor) {
    return tensor.at(tile.batch, tile.head, first_row) + offset_of_row(rows, tensor, row);
  };
  if constexpr (kVariant.saves) store_row_sum(row_in(problem.saved.row_sums), result.keys);
  if (problem.lse.data != nullptr) ptx::store_global(row_in(problem.lse), result.lse);
  if constexpr (kVariant.max_scores) {
    const HeadScalars<kVariant> scalars(problem, tile.batch, tile.head);
    ptx::store_global(row_in(problem.max_scores), result.max_score(scalars->unit));
  }
}

/// Writes `factor` times a warp's accumulator: its `rows`, counted from the tensor's `first_row`,
/// and its `columns`, counted from `first_column`.
template <class Gradient, class Layout, class Rows, class Columns>
__forceinline__ void write_gradient(Gradient& gradient, float factor, SharedTile<Layout> staging,
                                    const Tensor<char>& to, int batch, int head, int first_row,
                                    Rows rows, Columns columns, int first_column = 0) {
#pragma unroll
  for (int i = 0; i < Gradient::kLaneRows; ++i) gradient.scale_row(i, factor);
  const u32 own = lane_afresh();
  write_tile(gradient, staging,
             to.at(batch, head, first_row) + first_column * Layout::kElementBytes, to.row_stride,
             rows, columns, own);
}

/// The same for dK or dV. Those of a dK/dV split may stay in fp32.
template <class Gradient, class Layout, class Rows, class Columns>
__forceinline__ void write_key_gradient(bool is_fp32, Gradient& gradient, float factor,
                                        SharedTile<Layout> staging, const Tensor<char>& to,
                                        int batch, int head, int first_row, Rows rows,
                                        Columns columns, int first_column = 0) {
  if (!is_fp32) {
    return write_gradient(gradient, factor, staging, to, batch, head, first_row, rows, columns,
                          first_column);
  }
  const u32 own = lane_afresh();
#pragma unroll
  for (int i = 0; i < Gradient::kLaneRows; ++i) {
    const int row = Gradient::row(i, own);
    char* const first = to.at(batch, head, first_row + row) +
                        kFloatBytes * (first_column + Gradient::column(0, own));
#pragma unroll
    for (int j = 0; j < Gradient::kLaneColumns; j += 2) {
      const int column = Gradient::column(j, 0);
      ptx::store_global_if(rows.holds(row) && columns.holds(column), first + kFloatBytes * column,
                           bits_of(gradient(i, j) * factor), bits_of(gradient(i, j + 1) * factor));
    }
  }
}

}  // namespace tileattn::device
