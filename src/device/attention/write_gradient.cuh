#pragma once

#include "device/shared/forward_arguments.hpp"
#include "device/tile/copy.cuh"

namespace tileattn::device {

/// Writes `factor` times a warp's accumulator: its `rows`, counted from the tensor's `first_row`,
/// and its first `columns`. They pass through `staging`, the warp's own, to leave in whole lines.
template <Element kElement, class Gradient, class Layout>
__forceinline__ void write_gradient(Gradient& gradient, float factor, SharedTile<Layout> staging,
                                    const Tensor<char>& to, int sample, int head, int first_row,
                                    Range rows, int columns) {
#pragma unroll
  for (int i = 0; i < Gradient::kLaneRows; ++i) gradient.scale_row(i, factor);
  const u32 own = lane_afresh();
  char* const corner = to.at(sample, head, first_row);
#pragma unroll
  for (int column = 0; column < Gradient::kColumns; column += Layout::kColumns) {
    ptx::sync_warp();
    store_rounded<kElement>(staging, gradient, column);
    ptx::sync_warp();
    TileCopy<Layout, Gradient::kRows, 32, char>(staging, corner + 2 * column, to.row_stride, own)
        .store(rows, Below{columns - column});
  }
}

}  // namespace tileattn::device
