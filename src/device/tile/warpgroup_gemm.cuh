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
    constexpr int kBytes = Layout::kElementBytes;
    const SharedTile<TileLayout<Element::bf16, Layout::kRows, Layout::kColumns * kBytes / 2>>
        in_pairs{tile.address};
    auto held = as_left<16>(in_pairs.from_row(16 * warp)).template slice<kHeld * kBytes / 2>(0);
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
    start_product(c, a, b, [](int /*column*/) {});
  }

  /// The same, and calls before(column) ahead of each step. Starting a step waits for earlier ones.
  template <class C, class A, class Layout, class Before>
  static __forceinline__ void start_product(C& c, const A& a, SharedTile<Layout> b, Before before) {
    ptx::fence_wgmma();
#pragma unroll
    for (int k = 0; k < Layout::kColumns; k += kStep) {
      before(k);
      multiply(c, a, descriptor(b, 0, k), k);
    }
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
      ptx::wgmma<kElement, true, true>(c.fragments[0], descriptor(a, k, 0), descriptor(b, k, 0),
                                       k > 0);
    }
    ptx::commit_wgmma();
  }

  /// C += A B, or C = A B if it `is_first`. An e4m3 tile holds Bᵀ.
  template <class C, int kInner, class Layout>
  static __forceinline__ void start_adding(C& c, Operand<16, kInner>& a, SharedTile<Layout> b,
                                           bool is_first = false) {
    pin(c);
    pin(a);
    ptx::fence_wgmma();
#pragma unroll
    for (int k = 0; k < kInner; k += 16) {
      constexpr bool kHoldsTranspose = kElement == Element::e4m3;
      const u64 slice = kHoldsTranspose ? descriptor(b, 0, 2 * k) : descriptor(b, k, 0);
      ptx::wgmma<kElement, kHoldsTranspose>(c.fragments[0], a.blocks[0][k / 16], slice,
                                            k > 0 || !is_first);
    }
    ptx::commit_wgmma();
  }

  /// The same with A in shared memory.
  template <class C, class ALayout, class BLayout>
  static __forceinline__ void start_adding(C& c, SharedTile<ALayout> a, SharedTile<BLayout> b,
                                           bool is_first = false) {
    pin(c);
    ptx::fence_wgmma();
#pragma unroll
    for (int k = 0; k < BLayout::kRows; k += 16) {
      add_columns<0>(c, descriptor(a, 0, k), b, k, k > 0 || !is_first);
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
  static constexpr int kStep = 32 / bytes_of(kElement);

  /// One step along the inner axis, for C from column kFirst on. A wgmma takes up to 256.
  template <int kFirst, class C, class Layout>
  static __forceinline__ void add_columns(C& c, u64 a, SharedTile<Layout> b, int k, bool adds) {
    constexpr int kColumns = min_of(C::kColumns - kFirst, 256);
    auto& part = reinterpret_cast<float (&)[kColumns / 8][4]>(c.fragments[0][kFirst / 8]);
    ptx::wgmma<kElement, false, true>(part, a, descriptor(b, k, kFirst), adds);
    if constexpr (kFirst + kColumns < C::kColumns) add_columns<kFirst + kColumns>(c, a, b, k, adds);
  }

  /// One step along the inner axis.
  template <class C, class A>
  static __forceinline__ void multiply(C& c, const A& a, u64 b, int k) {
    if constexpr (requires { a.address; }) {
      ptx::wgmma<kElement>(c.fragments[0], descriptor(a, 0, k), b, k > 0);
    } else if constexpr (requires { a.blocks; }) {
      ptx::wgmma<kElement, true>(c.fragments[0], a.blocks[0][k / kStep], b, k > 0);
    } else if (k < A::kHeldColumns) {
      multiply(c, a.held, b, k);
    } else {
      multiply(c, a.tile, b, k);
    }
  }
};

}  // namespace tileattn::device
