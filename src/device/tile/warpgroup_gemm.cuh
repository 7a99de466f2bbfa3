// GEMMs of 64 rows that a warpgroup starts now and waits for later. Each warp holds 16 of the rows.
#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

template <int kColumns>
__forceinline__ void pin(Accumulator<16, kColumns>& tile) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) ptx::pin(tile.fragments[0][i / 4][i % 4]);
}

template <int kInner>
__forceinline__ void pin(Operand<16, kInner>& operand) {
  operand.fill([](u32(&block)[4], int /*outer*/, int /*inner*/) {
#pragma unroll
    for (int r = 0; r < 4; ++r) ptx::pin(block[r]);
  });
}

/// A tile whose first columns are also in registers.
template <int kHeld, class Layout>
struct PartlyHeld {
  static constexpr int kHeldColumns = kHeld;

  Operand<16, kHeld> held;
  SharedTile<Layout> tile;
};

/// The first 64 rows of a tile as A. Each `warp` of the warpgroup loads kHeld columns of its own
/// rows. It may release the tile only after a GEMM has taken them: an arrival can overtake the
/// loads, and TMA fills rows outside the tensor with zeros almost at once.
template <int kHeld, class Layout>
__forceinline__ auto left_operand(SharedTile<Layout> tile, int warp) {
  if constexpr (kHeld == 0) {
    return tile;
  } else {
    auto held = as_left<16>(tile.from_row(16 * warp)).template slice<kHeld>(0);
    pin(held);
    if constexpr (kHeld == Layout::kColumns) {
      return held;
    } else {
      return PartlyHeld<kHeld, Layout>{held, tile};
    }
  }
}

template <class Layout>
__forceinline__ u64 descriptor(SharedTile<Layout> tile, int row, int column) {
  const u64 corner =
      matrix_descriptor(tile.address, Layout::kRowBytes, Layout::kRows * Layout::kRowBytes);
  return advance_descriptor(corner, Layout::offset(row, column));
}

template <Element kElement>
struct WarpgroupGemm {
  /// C = A Bᵀ. A is a left_operand().
  template <class C, class A, class Layout>
  static __forceinline__ void start_product(C& c, const A& a, SharedTile<Layout> b) {
    ptx::fence_wgmma();
#pragma unroll
    for (int k = 0; k < Layout::kColumns; k += 16) multiply(c, a, descriptor(b, 0, k), k);
    ptx::commit_wgmma();
  }

  /// C = Aᵀ B, for the 64 columns of A from `first_column` on.
  template <class C, class ALayout, class BLayout>
  static __forceinline__ void start_product_across(C& c, SharedTile<ALayout> a, int first_column,
                                                   SharedTile<BLayout> b) {
    a.address += ALayout::offset(0, first_column);
    ptx::fence_wgmma();
#pragma unroll
    for (int k = 0; k < BLayout::kRows; k += 16) {
      ptx::wgmma<kElement, true>(c.fragments[0], descriptor(a, k, 0), descriptor(b, k, 0), k > 0);
    }
    ptx::commit_wgmma();
  }

  /// C += A B, or C = A B if it `is_first`.
  template <class C, class A, class Layout>
  static __forceinline__ void start_adding(C& c, A& a, SharedTile<Layout> b,
                                           bool is_first = false) {
    pin(c);
    pin(a);
    ptx::fence_wgmma();
#pragma unroll
    for (int k = 0; k < Layout::kRows; k += 16) {
      ptx::wgmma<kElement, false>(c.fragments[0], a.blocks[0][k / 16], descriptor(b, k, 0),
                                  k > 0 || !is_first);
    }
    ptx::commit_wgmma();
  }

  /// Waits for the GEMM into C, after which `kLater` more were started.
  template <int kLater, class C>
  static __forceinline__ void finish(C& c) {
    ptx::wait_for_wgmma<kLater>();
    pin(c);
  }

 private:
  /// One step along the inner axis.
  template <class C, class A>
  static __forceinline__ void multiply(C& c, const A& a, u64 b, int k) {
    if constexpr (requires { a.address; }) {
      ptx::wgmma<kElement>(c.fragments[0], descriptor(a, 0, k), b, k > 0);
    } else if constexpr (requires { a.blocks; }) {
      ptx::wgmma<kElement, true>(c.fragments[0], a.blocks[0][k / 16], b, k > 0);
    } else if (k < A::kHeldColumns) {
      multiply(c, a.held, b, k);
    } else {
      multiply(c, a.tile, b, k);
    }
  }
};

}  // namespace tileattn::device
