// The left operand that a warpgroup of the kernels for wide heads keeps through a work tile.
#pragma once

#include "device/ptx/bulk.cuh"
#include "device/shared/variant.hpp"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device::hopper::wide {

/// Of a result of 512. A thread of the second warpgroup cannot have registers for more than the
/// others.
inline constexpr int kScorerColumns = 64;
inline constexpr int kOtherColumns = kLargestValueDim - kScorerColumns;

/// Takes a tile's first kHeld columns into registers, and moves the others to `rest`. The tile is
/// then free. Only this `warp` of the warpgroup will read these rows.
template <int kHeld, class Layout>
__forceinline__ auto hold(SharedTile<Layout> tile, u32 rest, int warp) {
  using Rest = TileLayout<Layout::kElement, Layout::kRows, Layout::kColumns - kHeld>;
  constexpr u32 kHeldBytes = Layout::offset(0, kHeld);
  auto operand = left_operand<kHeld>(tile, warp);
  const auto own_rows = [warp](u32 address) {
    return SharedTile<Rest>{address}.from_row(16 * warp);
  };
  store(own_rows(rest),
        as_left<16>(own_rows(tile.address + kHeldBytes)).template slice<Rest::kColumns>(0));
  ptx::fence_shared_for_async();
  ptx::sync_warp();
  operand.tile.address = rest - kHeldBytes;
  return operand;
}

}  // namespace tileattn::device::hopper::wide
