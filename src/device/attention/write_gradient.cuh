#pragma once

#include "device/shared/tensor.hpp"
#include "device/tile/copy.cuh"

namespace tileattn::device {

/// Writes `factor` times a warp's accumulator: its `rows`, counted from the tensor's `first_row`,
/// and its `columns`, counted from `first_column`.
template <Element kElement, class Gradient, class Layout, class Rows, class Columns>
__forceinline__ void write_gradient(Gradient& gradient, float factor, SharedTile<Layout> staging,
                                    const Tensor<char>& to, int batch, int head, int first_row,
                                    Rows rows, Columns columns, int first_column = 0) {
#pragma unroll
  for (int i = 0; i < Gradient::kLaneRows; ++i) gradient.scale_row(i, factor);
  const u32 own = lane_afresh();
  write_tile<kElement>(gradient, staging, to.at(batch, head, first_row) + 2 * first_column,
                       to.row_stride, rows, columns, own);
}

}  // namespace tileattn::device
