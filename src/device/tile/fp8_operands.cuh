// An e4m3 tile in shared memory as the operand of a GEMM.
#pragma once

#include "device/tile/fp8.cuh"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

/// Where ldmatrix puts the bytes of a row: a lane has four neighbours of each 16.
__forceinline__ int fp8_column(int j, u32 own = lane()) {
  return j / 4 * 16 + static_cast<int>(own % 4 * 4) + j % 4;
}

/// As Bᵀ of a 16-bit GEMM, widened in registers. The columns of A must be in fp8_column() order.
template <Element kElement, class Layout>
struct WidenedRightTransposed {
  SharedTile<Layout> tile;

  template <int kWidth>
  [[nodiscard]] __forceinline__ Operand<Layout::kRows, kWidth> slice(int start) const {
    static_assert(kWidth == 32);
    const auto cursor = tile.cursor(lane() % 16, lane() / 16 * 16);
    Operand<Layout::kRows, kWidth> part;
#pragma unroll
    for (int row = 0; row < Layout::kRows; row += 16) {
      u32 bytes[4];
      ptx::load_matrices(bytes, cursor.at(row, start));
#pragma unroll
      for (int n = 0; n < 8; ++n)
        part.blocks[row / 16][n / 4][n % 4] =
            widen<kElement>(bytes[n / 2], n % 2 * 2, n % 2 * 2 + 1);
    }
    return part;
  }
};

/// The same as B. A transposing load keeps pairs of bytes together, so each 16 columns become one
/// fragment of the even ones and one of the odd ones.
template <Element kElement, class Layout>
struct WidenedRight {
  SharedTile<Layout> tile;

  template <int kWidth>
  [[nodiscard]] __forceinline__ Operand<Layout::kColumns, kWidth> slice(int start) const {
    static_assert(kWidth == 16);
    const auto cursor = tile.cursor(lane() % 16, lane() / 16 * 16);
    Operand<Layout::kColumns, kWidth> part;
#pragma unroll
    for (int column = 0; column < Layout::kColumns; column += 32) {
      u32 bytes[4];
      ptx::load_matrices_transposed(bytes, cursor.at(start, column));
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int parity = n % 4 / 2;
        part.blocks[column / 16 + n / 4][0][n % 4] =
            widen<kElement>(bytes[n / 4 * 2 + n % 2], parity, parity + 2);
      }
    }
    return part;
  }
};

/// Puts the columns of a product with a WidenedRight in fp8_column() order.
template <class Product>
__forceinline__ void interleave_columns(Product& product) {
  for_each_entry<Product>([&](int i, int j) {
    if (j % 4 != 1) return;
    const float even = product(i, j);
    product(i, j) = product(i, j + 1);
    product(i, j + 1) = even;
  });
}

/// For a warp: transposes 16 rows of a tile, from `row` on, into as many columns of another. They
/// arrive in the order in which to_operand() leaves the columns of an accumulator. Zeros stand in
/// for the rows that are not `kept`.
template <class From, class To, class Rows>
__forceinline__ void transpose_rows(SharedTile<From> from, SharedTile<To> to, int row, Rows kept,
                                    u32 own) {
  u32 mask = 0;
#pragma unroll
  for (int n = 0; n < 4; ++n)
    mask |= kept.holds(row + Accumulator<16, 16>::column(n, own)) ? 0xffU << 8 * n : 0;
  // A matrix takes the even columns of four lanes and the odd ones of four, to cover all banks.
  const u32 first = own < 16 ? 0x6420 : 0x7531;
  const auto source = from.cursor(row + own % 16, own / 16 * 16);
  const auto target = to.cursor(own / 16 * 16 + own % 8 * 2 + (own / 8 ^ own / 4) % 2, row);
  constexpr int kAtOnce = From::kColumns % 128 == 0 ? 4 : 2;
#pragma unroll
  for (int column = 0; column < From::kColumns; column += 32 * kAtOnce) {
    u32 bytes[kAtOnce][4];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n)
      ptx::load_matrices_transposed(bytes[n], source.at(0, column + 32 * n));
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      u32 words[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        words[r] = mask & ptx::select_bytes(bytes[n][r / 2 * 2], bytes[n][r / 2 * 2 + 1],
                                            first ^ r % 2 * 0x1111);
      }
      ptx::store_matrices(target.at(column + 32 * n, 0), words);
    }
  }
}

}  // namespace tileattn::device
