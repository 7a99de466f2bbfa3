// The bits of the output that rounding drops, on their way to the backward pass and back.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/warp.cuh"
#include "device/shared/saved.hpp"
#include "device/tile/thread.cuh"

namespace tileattn::device {

/// A lane's eight of kResidualColumns residuals.
struct Residuals {
  u32 words[2];
};

template <Element kElement>
__forceinline__ float scaled_for_residual(float value) {
  return kElement == Element::bf16 ? value : ptx::multiply(value, residual_scale(kElement));
}

/// Those of the lane's row i, from its column j on.
template <Element kElement, class Output>
__forceinline__ Residuals residuals_of(const Output& output, int i, int j) {
  constexpr int kShift = residual_shift(kElement);
  const auto pair = [&](int n) {
    const u32 halves = ptx::select_bytes(scaled_for_residual<kElement>(output(i, j + n)),
                                         scaled_for_residual<kElement>(output(i, j + n + 1)),
                                         0x5410 + kShift / 8 * 0x1111);
    return halves >> kShift % 8;
  };
  return {
      {ptx::select_bytes(pair(0), pair(2), 0x6420), ptx::select_bytes(pair(4), pair(6), 0x6420)}};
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

/// The value that was rounded to `rounded`, to within 1/128 of that number's last place.
template <Element kElement>
__forceinline__ float unrounded(float rounded, u32 residual) {
  constexpr int kShift = residual_shift(kElement);
  const u32 bits = bits_of(scaled_for_residual<kElement>(rounded));
  const int steps = static_cast<signed char>(residual - (bits >> kShift));
  // An output that is all but exact, as in a one-hot row, stays so.
  if (steps == 0 || steps == -1) return rounded;
  return as_float(bits + steps * (1 << kShift) + (1 << (kShift - 1))) / residual_scale(kElement);
}

}  // namespace tileattn::device
