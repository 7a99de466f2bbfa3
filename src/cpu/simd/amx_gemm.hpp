// The GEMM on Intel AMX. Only this file has tile instructions.
//
// A tile register is 16 vectors. Those of the factors hold a pair of bf16 numbers in each lane, and
// one instruction adds 32 products to each fp32 sum. It takes subnormal numbers for zero.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

inline constexpr Index kTileRows = 16;

/// How far one instruction advances along the inner axis.
inline constexpr Index kStepDepth = 2 * kTileRows;

// A pair's first number is in the low half of its lane.
inline constexpr std::uint32_t kHighHalf = 0xffff0000;

inline Floats first_of(Words pairs) { return bit_cast<Floats>(pairs << 16); }
inline Floats second_of(Words pairs) { return bit_cast<Floats>(pairs & kHighHalf); }

/// A panel's factors lie in memory that is typed as floats.
inline Words read_pairs(const Words* from) {
  Words pairs;
  __builtin_memcpy(&pairs, from, sizeof(pairs));
  return pairs;
}

/// A left factor has a vector for each row and step. A right one has 16 for each step and vector of
/// columns, one for each pair of the step. Strides are in vectors.
struct PairMatrix {
  const Words* data;
  Index row_stride;
  Index step_stride;
  Index column_stride = 0;
};

/// C = A B, or C += A B if `adds`.
struct PairGemm {
  PairMatrix a;
  PairMatrix b;
  Floats* c;
  Index pitch;  ///< of C
  Index rows;   ///< C has room for whole tiles
  Index width;  ///< in vectors
  Index steps;
  bool adds;
};

/// Gives all eight registers their full size.
inline void configure_tiles() {
  struct alignas(64) Config {
    std::uint8_t palette;
    std::uint8_t start_row;
    Array<std::uint8_t, 14> reserved;
    Array<std::uint16_t, 16> row_bytes;
    Array<std::uint8_t, 16> rows;
  };
  // A constant, because GCC takes the instruction to read only the first 8 bytes.
  static constexpr Config kConfig{.palette = 1,
                                  .start_row = 0,
                                  .reserved = {},
                                  .row_bytes = {{64, 64, 64, 64, 64, 64, 64, 64}},
                                  .rows = {{16, 16, 16, 16, 16, 16, 16, 16}}};
  _tile_loadconfig(&kConfig);
}

/// Spares the kernel saving the registers, and lets the core sleep deeply.
inline void release_tiles() { _tile_release(); }

/// One or two tiles of C each way. Registers 0 to 3 hold those, 4 and 5 hold A, and 6 and 7 hold B.
template <bool kIsTall, bool kIsWide>
[[gnu::always_inline]] inline void multiply_block(const PairGemm& gemm, Index row, Index column) {
  constexpr Index kBytes = sizeof(Floats);
  const Index a_bytes = gemm.a.row_stride * kBytes;
  const Index b_bytes = gemm.b.row_stride * kBytes;
  const Index c_bytes = gemm.pitch * kBytes;
  const Words* a = gemm.a.data + row * gemm.a.row_stride;
  const Words* b = gemm.b.data + column * gemm.b.column_stride;
  Floats* const upper = gemm.c + row * gemm.pitch + column;
  Floats* const lower = upper + kTileRows * gemm.pitch;

  if (gemm.adds) {
    _tile_loadd(0, upper, c_bytes);
    if constexpr (kIsWide) _tile_loadd(1, upper + 1, c_bytes);
    if constexpr (kIsTall) _tile_loadd(2, lower, c_bytes);
    if constexpr (kIsTall && kIsWide) _tile_loadd(3, lower + 1, c_bytes);
  } else {
    _tile_zero(0);
    if constexpr (kIsWide) _tile_zero(1);
    if constexpr (kIsTall) _tile_zero(2);
    if constexpr (kIsTall && kIsWide) _tile_zero(3);
  }

  // A passes once for each strip of B, so its loads are told to leave B in the L1 cache.
  for (Index step = 0; step < gemm.steps; ++step) {
    _tile_stream_loadd(4, a, a_bytes);
    _tile_loadd(6, b, b_bytes);
    _tile_dpbf16ps(0, 4, 6);
    if constexpr (kIsWide) {
      _tile_loadd(7, b + gemm.b.column_stride, b_bytes);
      _tile_dpbf16ps(1, 4, 7);
    }
    if constexpr (kIsTall) {
      _tile_stream_loadd(5, a + kTileRows * gemm.a.row_stride, a_bytes);
      _tile_dpbf16ps(2, 5, 6);
      if constexpr (kIsWide) _tile_dpbf16ps(3, 5, 7);
    }
    a += gemm.a.step_stride;
    b += gemm.b.step_stride;
  }

  _tile_stored(0, upper, c_bytes);
  if constexpr (kIsWide) _tile_stored(1, upper + 1, c_bytes);
  if constexpr (kIsTall) _tile_stored(2, lower, c_bytes);
  if constexpr (kIsTall && kIsWide) _tile_stored(3, lower + 1, c_bytes);
}

template <bool kIsWide>
[[gnu::always_inline]] inline void multiply_strip(const PairGemm& gemm, Index column) {
  Index row = 0;
  for (; row + kTileRows < gemm.rows; row += 2 * kTileRows) {
    multiply_block<true, kIsWide>(gemm, row, column);
  }
  if (row < gemm.rows) multiply_block<false, kIsWide>(gemm, row, column);
}

/// The tiles must be configured.
[[gnu::noinline]] inline void multiply_on_tiles(const PairGemm& given) {
  const PairGemm gemm = given;              // a copy stays in registers across the tile stores
  __atomic_signal_fence(__ATOMIC_SEQ_CST);  // GCC does not know that a tile load reads memory
  Index column = 0;
  for (; column + 1 < gemm.width; column += 2) multiply_strip<true>(gemm, column);
  if (column < gemm.width) multiply_strip<false>(gemm, column);
}

/// Much slower, but it keeps subnormal numbers.
[[gnu::noinline]] inline void multiply_by_fma(const PairGemm& gemm) {
  const auto [a, b, c, pitch, rows, width, steps, adds] = gemm;
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < width; ++column) {
      Floats& sum = c[row * pitch + column];
      if (!adds) sum = Floats{};
      for (Index step = 0; step < steps; ++step) {
        const Words left = read_pairs(&a.data[row * a.row_stride + step * a.step_stride]);
        const Words* const right = b.data + step * b.step_stride + column * b.column_stride;
        const Floats firsts = first_of(left);
        const Floats seconds = second_of(left);
        Floats part{};
        for (Index pair = 0; pair < kTileRows; ++pair) {
          const Words pairs = read_pairs(&right[pair * b.row_stride]);
          part += firsts[pair] * first_of(pairs) + seconds[pair] * second_of(pairs);
        }
        sum += part;
      }
    }
  }
}

}  // namespace tileattn::cpu::TILEATTN_ISA
