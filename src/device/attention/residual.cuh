// The bits of the output that rounding drops, on their way to the backward pass and back.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/shared/saved.hpp"
#include "device/tile/warp.cuh"

namespace tileattn::device {

__forceinline__ void store_row_sum(char* to, const RowSum& keys) {
  ptx::store_global(to, keys.max, keys.sum);
}

/// A lane's eight of kResidualColumns residuals.
struct Residuals {
  u32 words[2];
};

template <Element kElement>
__forceinline__ float scaled_for_residual(float value) {
  return kElement == Element::bf16 ? value : ptx::multiply(value, residual_scale(kElement));
}

/// Those of two values, in bytes 1 and 3.
template <Element kElement>
__forceinline__ u32 spaced_residuals(float first, float second) {
  constexpr int kShift = residual_shift(kElement);
  const u32 halves =
      ptx::select_bytes(scaled_for_residual<kElement>(first), scaled_for_residual<kElement>(second),
                        0x5410 + kShift / 8 * 0x1111);
  return (halves << (8 - kShift % 8)) + 0x00800080;
}

/// Those of the lane's row i, from its column j on.
template <Element kElement, class Output>
__forceinline__ Residuals residuals_of(const Output& output, int i, int j) {
  const auto pair = [&](int n) {
    return spaced_residuals<kElement>(output(i, j + n), output(i, j + n + 1));
  };
  return {
      {ptx::select_bytes(pair(0), pair(2), 0x7531), ptx::select_bytes(pair(4), pair(6), 0x7531)}};
}

/// Where the residual of a column lies in its row.
constexpr int place_of_residual(int column) {
  const int within = column % kResidualColumns;
  return column - within + within % 8 / 2 * 8 + within / 8 * 2 + within % 2;
}

/// Transposes a quad's pairs of residuals, which gives each lane those of eight adjacent columns.
__forceinline__ Residuals in_column_order(Residuals own) {
  const auto swap = [](u32 word, int bit) {
    return bits_of(ptx::shuffle_xor(as_float(word), bit));
  };
  auto& [low, high] = own.words;
  const bool is_upper = (lane() & 2) != 0;
  const u32 word = swap(is_upper ? low : high, 2);
  low = is_upper ? word : low;
  high = is_upper ? high : word;
  const bool is_odd = (lane() & 1) != 0;
  const u32 pairs = swap(ptx::select_bytes(low, high, is_odd ? 0x5410 : 0x7632), 1);
  return {{ptx::select_bytes(low, pairs, is_odd ? 0x3254 : 0x5410),
           ptx::select_bytes(high, pairs, is_odd ? 0x3276 : 0x7610)}};
}

/// The value that was rounded to `rounded`, to within 1/256 of that number's last place. Its
/// residual is byte `n` of `word`.
template <Element kElement>
__forceinline__ float unrounded(float rounded, u32 word, int n) {
  constexpr int kToTop = 24 - residual_shift(kElement);
  const u32 bits = bits_of(scaled_for_residual<kElement>(rounded));
  const auto steps =
      static_cast<int>(ptx::select_bytes(word, 0U, n << 12 | 0x444) - (bits << kToTop));
  return as_float(bits + (steps >> kToTop)) * (1 / residual_scale(kElement));
}

}  // namespace tileattn::device
