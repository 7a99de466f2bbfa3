#pragma once

#include "instructions.hpp"

namespace emulator {

inline float flush_subnormal(float x) {
  return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x;
}

}  // namespace emulator

namespace tileattn::device::ptx {

inline float infinity() { return __builtin_inff(); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float multiply(float a, float b) { return a * b; }
inline float max(float a, float b) { return a > b || b != b ? a : b; }
inline constexpr bool kHasMaxOfThree = __CUDA_ARCH__ >= 900;
inline float max_of_positive(float a, float b, float c) {
  return bit_cast<float>(max_of(bit_cast<int>(a), max_of(bit_cast<int>(b), bit_cast<int>(c))));
}
inline float abs(float x) { return __builtin_fabsf(x); }

inline float saturated_fma(float a, float b, float c) {
  const float result = fma(a, b, c);
  return result > 1 ? 1 : result > 0 ? result : 0;
}

inline float exp2(float x) { return emulator::flush_subnormal(__builtin_exp2f(x)); }
inline float log2(float x) { return __builtin_log2f(emulator::flush_subnormal(x)); }
inline float reciprocal(float x) {
  return emulator::flush_subnormal(1 / emulator::flush_subnormal(x));
}

/// Near ±1 it is about as coarse as a GPU's, which shows in 1 - tanh².
inline float tanh(float x) {
  const float exact = __builtin_tanhf(x);
  return __builtin_fabsf(x) < 1 ? exact : __builtin_rintf(exact * 0x1p18F) * 0x1p-18F;
}

inline u32 select_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int n = 0; n < 4; ++n) result |= (bytes >> 8 * (selector >> 4 * n & 7) & 0xff) << 8 * n;
  return result;
}

inline u32 select_bytes(float low, float high, u32 selector) {
  return select_bytes(bits_of(low), bits_of(high), selector);
}

template <Element kElement>
float unpack(u32 pair, int half) {
  return emulator::unpack(kElement, pair >> 16 * half & 0xffff);
}

template <Element kElement>
u32 pack(float first, float second) {
  return emulator::pack(kElement, first, second);
}

inline constexpr bool kHasFp8Conversions = __CUDA_ARCH__ >= 890;

inline u32 pack_e4m3(float first, float second, float third, float fourth) {
  return emulator::pack(Element::e4m3, first, second) | emulator::pack(Element::e4m3, third, fourth)
                                                            << 16;
}

inline u32 unpack_e4m3(u32 bytes, int half) {
  const auto number = [&](int n) { return emulator::unpack(Element::e4m3, bytes >> 8 * n & 0xff); };
  return pack<Element::fp16>(number(2 * half), number(2 * half + 1));
}

template <Element kElement>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int n) {
    return fma(unpack<kElement>(a, n), unpack<kElement>(b, n), unpack<kElement>(c, n));
  };
  return pack<kElement>(half(0), half(1));
}

}  // namespace tileattn::device::ptx
