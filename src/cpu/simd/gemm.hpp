#pragma once

#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// A matrix that is read one number at a time, so that transposing it is free.
struct ScalarMatrix {
  const float* data;
  Index row_stride;
  Index column_stride;
};

/// Rounding error grows with the length of a chain of sums, so longer ones are added up in blocks.
inline constexpr Index kMaxChain = 64;

/// Calls `visit(row, column)` for each sum of a block. Unrolling keeps the sums in registers.
template <int kWidth, class Visit>
[[gnu::always_inline]] inline void for_block(Visit visit) {
#pragma GCC unroll 8
  for (Index i = 0; i < kBlockRows; ++i) {
#pragma GCC unroll 4
    for (Index j = 0; j < kWidth; ++j) visit(i, j);
  }
}

/// C = start(C) + A B, where A is (rows, depth). The rows of B and of C are kWidth vectors long and
/// `pitch` apart. `start(vector, column)` gives what a vector of C keeps. Rounds `rows` up to
/// kBlockRows.
template <int kWidth, class Start>
[[gnu::noinline]] void gemm(ScalarMatrix a, const Floats* b, Floats* c, Index pitch, Index rows,
                            Index depth, Start start) {
  for (Index row = 0; row < rows; row += kBlockRows) {
    const float* a_block = a.data + row * a.row_stride;
    Floats* c_block = c + row * pitch;
    for (Index first = 0; first < depth; first += kMaxChain) {
      Array<Array<Floats, kWidth>, kBlockRows> sums{};
      const Index end = min(first + kMaxChain, depth);
#pragma GCC unroll 2
      for (Index k = first; k < end; ++k) {
        for_block<kWidth>([&](Index i, Index j) {
          sums[i][j] += a_block[i * a.row_stride + k * a.column_stride] * b[k * pitch + j];
        });
      }
      if (first == 0) {
        for_block<kWidth>([&](Index i, Index j) {
          c_block[i * pitch + j] = start(c_block[i * pitch + j], j) + sums[i][j];
        });
      } else {
        for_block<kWidth>([&](Index i, Index j) { c_block[i * pitch + j] += sums[i][j]; });
      }
    }
  }
}

/// gemm() at a width from 1 to kWidth. C keeps what it held if `adds`.
template <int kWidth = kBlockVectors>
void gemm_at_width(Index width, ScalarMatrix a, const Floats* b, Floats* c, Index pitch, Index rows,
                   Index depth, bool adds) {
  if constexpr (kWidth > 1) {
    if (width < kWidth) return gemm_at_width<kWidth - 1>(width, a, b, c, pitch, rows, depth, adds);
  }
  gemm<kWidth>(a, b, c, pitch, rows, depth,
               [adds](const Floats& old, Index /*column*/) { return adds ? old : Floats{}; });
}

}  // namespace tileattn::cpu::TILEATTN_ISA
