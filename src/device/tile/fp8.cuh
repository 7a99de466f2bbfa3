// Conversions between e4m3 and wider numbers. Four e4m3 travel in a u32, the first in its low byte.
#pragma once

#include "device/ptx/math.cuh"

namespace tileattn::device {

/// Rounds to nearest, and saturates at ±448. NaN stays NaN.
__forceinline__ u32 to_e4m3(float first, float second, float third, float fourth) {
  if constexpr (ptx::kHasFp8Conversions) {
    return ptx::pack_e4m3(first, second, third, fourth);
  } else {
    const auto byte = [](float number) -> u32 {
      if (number != number) return 0x7f;
      const float size = min_of(ptx::abs(number), kLargestE4m3);
      // Beside this power of two, a float keeps the bits that e4m3 does.
      const float rounder = as_float(bits_of(ptx::max(size, 0x1p-6F)) & 0x7f800000) * 0x1p20F;
      const float rounded = (size + rounder) - rounder;
      return (bits_of(number) >> 24 & 0x80) | bits_of(ptx::multiply(rounded, 0x1p-120F)) >> 20;
    };
    return byte(first) | byte(second) << 8 | byte(third) << 16 | byte(fourth) << 24;
  }
}

/// The first (`half` = 0) or the second two of the bytes, as fp16.
__forceinline__ u32 e4m3_to_fp16(u32 bytes, int half) {
  if constexpr (ptx::kHasFp8Conversions) {
    return ptx::unpack_e4m3(bytes, half);
  } else {
    constexpr u32 kSigns = 0x80008000;
    constexpr u32 kChangeOfBias = 0x5c005c00;  // 256
    const u32 spread = ptx::select_bytes(bytes, 0U, half == 0 ? 0x1404 : 0x3424);
    const u32 sizes = (spread & ~kSigns) >> 1;
    const u32 nans = (sizes + 0x00800080) & 0x40004000;
    return ptx::fma_pairs<Element::fp16>((spread & kSigns) | sizes | nans, kChangeOfBias, kSigns);
  }
}

/// Two of the bytes, by their indices, as a pair of 16-bit elements. That is exact.
template <Element kElement>
__forceinline__ u32 widen(u32 bytes, int first, int second) {
  const u32 of_first = e4m3_to_fp16(bytes, first / 2);
  const u32 of_second = e4m3_to_fp16(bytes, second / 2);
  if constexpr (kElement == Element::bf16) {
    return ptx::select_bytes(ptx::unpack<Element::fp16>(of_first, first % 2),
                             ptx::unpack<Element::fp16>(of_second, second % 2), 0x7632);
  } else {
    if (first % 2 == 0 && second == first + 1) return of_first;
    return ptx::select_bytes(of_first, of_second, 0x5410 + first % 2 * 0x22 + second % 2 * 0x2200);
  }
}

/// The first (`half` = 0) or the second eight.
template <Element kElement>
__forceinline__ Chunk widen_half(const Chunk& bytes, int half) {
  Chunk wide;
#pragma unroll
  for (int n = 0; n < 4; ++n)
    wide.pairs[n] = widen<kElement>(bytes.pairs[2 * half + n / 2], n % 2 * 2, n % 2 * 2 + 1);
  return wide;
}

}  // namespace tileattn::device
