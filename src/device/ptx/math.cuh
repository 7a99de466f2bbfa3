// One instruction each, so that no compiler flag changes what they cost or compute.
#pragma once

#include "device/shared/element.hpp"

namespace tileattn::device::ptx {

__forceinline__ float infinity() { return __int_as_float(0x7f800000); }

__forceinline__ float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }

/// The same, cut to the range from 0 to 1. NaN gives 0.
__forceinline__ float saturated_fma(float a, float b, float c) {
  float result;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

/// A product that is never fused into a later sum.
__forceinline__ float multiply(float a, float b) { return __fmul_rn(a, b); }

/// Ignores a NaN on either side.
__forceinline__ float max(float a, float b) { return fmaxf(a, b); }

inline constexpr bool kHasMaxOfThree = __CUDA_ARCH__ >= 900;

/// Compares them like signed integers, which is right if one is +0 or more. With kHasMaxOfThree it
/// is one instruction.
__forceinline__ float max_of_positive(float a, float b, float c) {
  float result;
  asm("{\n.reg .b32 x, y, z;\nmov.b32 x, %1;\nmov.b32 y, %2;\nmov.b32 z, %3;\n"
      "max.s32 x, x, y;\nmax.s32 x, x, z;\nmov.b32 %0, x;\n}"
      : "=f"(result)
      : "f"(a), "f"(b), "f"(c));
  return result;
}

__forceinline__ float abs(float x) { return fabsf(x); }

__forceinline__ float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__forceinline__ float log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__forceinline__ float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__forceinline__ float tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Each of the selector's four hex digits picks a byte: 0 to 3 of `low`, or 4 to 7 of `high`.
__forceinline__ u32 select_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

/// The same on the bits of floats. A cast would make the compiler hold their accumulator as
/// integers, and copy registers in a main loop.
__forceinline__ u32 select_bytes(float low, float high, u32 selector) {
  u32 result;
  asm("{\n.reg .b32 a, b;\nmov.b32 a, %1;\nmov.b32 b, %2;\nprmt.b32 %0, a, b, %3;\n}"
      : "=r"(result)
      : "f"(low), "f"(high), "r"(selector));
  return result;
}

/// The first (`half` = 0) or second of two 16-bit values.
template <Element kElement>
__forceinline__ float unpack(u32 pair, int half) {
  if constexpr (kElement == Element::bf16) {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xffff0000);
  } else {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(static_cast<u16>(pair >> 16 * half)));
    return result;
  }
}

/// Rounds both to the nearest 16-bit value.
template <Element kElement>
__forceinline__ u32 pack(float first, float second) {
  u32 pair;
  if constexpr (kElement == Element::fp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

inline constexpr bool kHasFp8Conversions = __CUDA_ARCH__ >= 890;

/// With kHasFp8Conversions: rounds each to the nearest e4m3, and saturates.
__forceinline__ u32 pack_e4m3(float first, float second, float third, float fourth) {
  u32 bytes;
  asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
      : "=r"(bytes)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bytes;
}

/// With kHasFp8Conversions: the two e4m3 in one `half` of the bytes, as fp16.
__forceinline__ u32 unpack_e4m3(u32 bytes, int half) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<u16>(bytes >> 16 * half)));
  return pair;
}

/// a · b + c in each half of the words.
template <Element kElement>
__forceinline__ u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  if constexpr (kElement == Element::fp16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

}  // namespace tileattn::device::ptx
