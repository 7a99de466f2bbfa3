// Checked views as a Problem holds them. Packed ones lack the batch axis.
#pragma once

#include "core/problem.hpp"
#include "core/validate/views.hpp"
#include "tileattn/view.hpp"

namespace tileattn {

/// Takes (batch, seq, heads, dim).
template <class Void>
Rows<Void> rows_of(const BasicView<Void>& view) {
  if (view.shape.rank() == 3) return {view.data, 0, stride_of(view, 0), stride_of(view, 1)};
  return {view.data, stride_of(view, 0), stride_of(view, 1), stride_of(view, 2)};
}

/// Takes (batch, heads, seq).
template <class Float, class Void>
Rows<Float> lse_rows(const BasicView<Void>& lse) {
  const int rank = lse.shape.rank();
  return {.data = static_cast<Float*>(lse.data),
          .batch_stride = rank == 3 ? stride_of(lse, 0) : 0,
          .row_stride = stride_of(lse, rank - 1),
          .head_stride = stride_of(lse, rank - 2)};
}

}  // namespace tileattn
