// Tiles that a warp holds in registers, laid out as the tensor cores want them.
#pragma once

#include "device/tile/fp8.cuh"
#include "device/tile/warp.cuh"

namespace tileattn::device {

/// An fp32 tile. A lane sees its part as a small matrix: one row in eight, and of those rows one
/// pair of columns in four. The four lanes that share a row are a quad.
template <int kRowCount, int kColumnCount>
struct Accumulator {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kLaneColumns = kColumns / 4;
  static constexpr int kSliceColumns = 32;

  float fragments[kRows / 16][kColumns / 8][4];

  __forceinline__ float& operator()(int i, int j) {
    return fragments[i / 2][j / 2][i % 2 * 2 + j % 2];
  }
  __forceinline__ float operator()(int i, int j) const {
    return fragments[i / 2][j / 2][i % 2 * 2 + j % 2];
  }

  /// Where the lane's (i, j) lies in the tile.
  static __forceinline__ int row(int i, u32 own = lane()) {
    return static_cast<int>(own / 4) + 8 * i;
  }
  static __forceinline__ int column(int j, u32 own = lane()) {
    return static_cast<int>(own % 4 * 2) + j / 2 * 8 + j % 2;
  }

  /// Calls f(Range) for slices of the columns: the steps in which work on a tile can be skipped.
  template <class F>
  static __forceinline__ void for_each_slice(F f) {
#pragma unroll
    for (int first = 0; first < kColumns; first += kSliceColumns) {
      f(Range{first, min_of(first + kSliceColumns, kColumns)});
    }
  }

  /// Replaces each value of the lane's row i with f(value).
  template <class F>
  __forceinline__ void map_row(int i, F f) {
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) (*this)(i, j) = f((*this)(i, j));
  }

  __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) (*this)(i, j) = 0;
    }
  }

  __forceinline__ void scale_row(int i, float factor) {
    map_row(i, [&](float value) { return ptx::multiply(value, factor); });
  }

  /// Folds the lane's part of row i into `result`; pairs first, which halves the chain of waits.
  template <class F>
  __forceinline__ float fold_row(int i, float result, F f) const {
#pragma unroll
    for (int j = 0; j < kLaneColumns; j += 2) {
      result = f(result, f((*this)(i, j), (*this)(i, j + 1)));
    }
    return result;
  }
};

/// A matrix of which the warp holds the transpose, so that it can be a GEMM's left operand as such.
template <class Held>
struct Transposed {
  static constexpr int kRows = Held::kColumns;
  static constexpr int kColumns = Held::kRows;
  static constexpr int kLaneRows = Held::kLaneColumns;
  static constexpr int kLaneColumns = Held::kLaneRows;

  Held held;

  __forceinline__ float& operator()(int i, int j) { return held(j, i); }
  __forceinline__ float operator()(int i, int j) const { return held(j, i); }

  static __forceinline__ int row(int i, u32 own = lane()) { return Held::column(i, own); }
  static __forceinline__ int column(int j, u32 own = lane()) { return Held::row(j, own); }
};

/// Calls f(i, j) for each of a lane's entries of an Accumulator or its transpose.
template <class Tile, class F>
__forceinline__ void for_each_entry(F f) {
#pragma unroll
  for (int i = 0; i < Tile::kLaneRows; ++i) {
#pragma unroll
    for (int j = 0; j < Tile::kLaneColumns; ++j) f(i, j);
  }
}

/// Combines the values of the four lanes that share a row, and gives each the result.
template <class F>
__forceinline__ float reduce_quad(float value, F f) {
  value = f(value, ptx::shuffle_xor(value, 1));
  return f(value, ptx::shuffle_xor(value, 2));
}

/// A 16-bit GEMM operand in blocks of 16x16. The outer axis is A's rows or B's columns; the inner
/// axis is the one summed over.
template <int kOuter, int kInner>
struct Operand {
  u32 blocks[kOuter / 16][kInner / 16][4];

  /// What an Accumulator of the same shape has at (i, j) and (i, j + 1).
  __forceinline__ u32& pair(int i, int j) { return blocks[i / 2][j / 4][i % 2 + j % 4]; }

  template <int kWidth>
  [[nodiscard]] __forceinline__ Operand<kOuter, kWidth> slice(int start) const {
    return part_from<kOuter, kWidth>(0, start);
  }

  template <int kHeight, int kWidth>
  [[nodiscard]] __forceinline__ Operand<kHeight, kWidth> part_from(int first_outer,
                                                                   int first_inner) const {
    Operand<kHeight, kWidth> part;
    part.fill([&](u32(&block)[4], int outer, int inner) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        block[r] = blocks[(first_outer + outer) / 16][(first_inner + inner) / 16][r];
      }
    });
    return part;
  }

  /// Calls f(block, outer, inner) for each block, with the coordinates of its corner.
  template <class F>
  __forceinline__ void fill(F f) {
#pragma unroll
    for (int inner = 0; inner < kInner; inner += 16) {
#pragma unroll
      for (int outer = 0; outer < kOuter; outer += 16) {
        f(blocks[outer / 16][inner / 16], outer, inner);
      }
    }
  }

  /// f(i, j) gives the pair that an Accumulator of the same shape has at (i, j) and (i, j + 1): the
  /// layouts agree, so no data changes lanes.
  template <class F>
  __forceinline__ void fill_pairs(F f) {
    fill([&](u32(&block)[4], int outer, int inner) {
#pragma unroll
      for (int r = 0; r < 4; ++r) block[r] = f(outer / 8 + r % 2, inner / 4 + r / 2 * 2);
    });
  }
};

/// Two e4m3 along the inner axis take the place of one 16-bit element.
template <Element kElement, int kOuter, int kInner>
using OperandOf = Operand<kOuter, bytes_of(kElement, kInner) / 2>;

/// One GEMM's result as the next one's left operand. In e4m3 a word takes the lane's four
/// of 16 columns, and the rows of the right operand must be in that order too.
template <Element kElement, int kRows, int kColumns>
__forceinline__ auto to_operand(const Accumulator<kRows, kColumns>& tile) {
  OperandOf<kElement, kRows, kColumns> operand;
  operand.fill_pairs([&](int i, int j) {
    if constexpr (kElement == Element::e4m3) {
      return to_e4m3(tile(i, 2 * j), tile(i, 2 * j + 1), tile(i, 2 * j + 2), tile(i, 2 * j + 3));
    } else {
      return ptx::pack<kElement>(tile(i, j), tile(i, j + 1));
    }
  });
  return operand;
}

}  // namespace tileattn::device
