// Moving elements between a caller's rows and vectors of fp32. Narrowing rounds to nearest even.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(TILEATTN_NEON)
#include <arm_neon.h>
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/simd/vector.hpp"
#include "device/shared/element.hpp"
#include "device/shared/saved.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Drops the low `count` bits, rounding to nearest even.
inline Words shift_rounding(Words bits, unsigned count) {
  return (bits + ((1U << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

struct Fp32 {
  float bits;

  using Packed = Floats;
  static Floats widen(Packed x) { return x; }
  static Packed narrow(Floats x) { return x; }
};

struct Bf16 {
  std::uint16_t bits;

  using Packed = HalfWords;
  static Floats widen(Packed x) {
#ifdef __AVX512F__  // GCC 12 would convert each half by itself
    const auto words = bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(x)));
#else
    const Words words = __builtin_convertvector(x, Words);
#endif
    return bit_cast<Floats>(words << 16);
  }
  static Packed narrow(Floats x) {
    const auto word = bit_cast<Words>(x);
    const Ints is_nan = (word & 0x7fffffff) > 0x7f800000;  // rounding could turn it into a number
    return __builtin_convertvector(is_nan ? (word >> 16) | 0x40 : shift_rounding(word, 16), Packed);
  }
};

struct Fp16 {
  std::uint16_t bits;

  using Packed = HalfWords;
#if defined(__AVX512F__)
  // The unmasked forms draw a false warning from GCC 12.
  static Floats widen(Packed x) { return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(x)); }
  static Packed narrow(Floats x) {
    return bit_cast<Packed>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__) && defined(__F16C__)
  static Floats widen(Packed x) { return _mm256_cvtph_ps(bit_cast<__m128i>(x)); }
  static Packed narrow(Floats x) {
    return bit_cast<Packed>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(TILEATTN_NEON)
  static Floats widen(Packed x) { return vcvt_f32_f16(bit_cast<float16x4_t>(x)); }
  static Packed narrow(Floats x) { return bit_cast<Packed>(vcvt_f16_f32(x)); }
#else
  static constexpr unsigned kExtraMantissaBits = 23 - 10;
  static constexpr unsigned kExtraBias = (127 - 15) << 23;

  // The last place of 0.5 in fp32 is the step between fp16's subnormals, so adding it aligns them.
  static constexpr float kAligner = 0.5F;
  static constexpr unsigned kAlignerBits = __builtin_bit_cast(unsigned, kAligner);

  static Floats widen(Packed x) {
    const Words half = __builtin_convertvector(x, Words);
    const Words magnitude = half & 0x7fff;
    const Words normal = (magnitude << kExtraMantissaBits) + kExtraBias;
    const auto subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude | kAlignerBits) - kAligner);
    Words word = magnitude < 0x400 ? subnormal : normal;
    word = magnitude >= 0x7c00 ? normal | 0x7f800000 : word;
    return bit_cast<Floats>(word | (half & 0x8000) << 16);
  }

  static Packed narrow(Floats x) {
    const Words magnitude = bit_cast<Words>(x) & 0x7fffffff;
    const auto absolute = bit_cast<Floats>(magnitude);
    const Words normal = shift_rounding(magnitude - kExtraBias, kExtraMantissaBits);
    const Words subnormal = bit_cast<Words>(absolute + kAligner) - kAlignerBits;
    Words half = absolute < 0x1p-14F ? subnormal : min(normal, Words{} + 0x7c00);
    half = magnitude > 0x7f800000 ? Words{} + 0x7e00 : half;
    return __builtin_convertvector(half | (bit_cast<Words>(x) >> 16 & 0x8000), Packed);
  }
#endif
};

struct E4m3 {
  std::uint8_t bits;

  using Packed = Bytes;

#if (defined(__AVX2__) && defined(__F16C__)) || defined(TILEATTN_NEON)
  /// By way of the fp16 with the same exponent and mantissa, which is 256 times smaller.
  static Floats widen(Packed x) {
    // The exponent's top bit copies the sign. It must be set for NaN alone, and only there does
    // adding a last place carry into it.
    const HalfWords half = sign_extended(x) << 7;
    return Fp16::widen(half ^ ((half + 0x80) & 0x4000)) * 256;
  }

  // GCC 12 would convert the bytes in parts.
  static HalfWords sign_extended(Packed x) {
#if defined(__AVX512F__)
    return bit_cast<HalfWords>(_mm256_cvtepi8_epi16(bit_cast<__m128i>(x)));
#elif defined(__AVX2__)
    return bit_cast<HalfWords>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(bit_cast<std::int64_t>(x))));
#else
    return bit_cast<HalfWords>(vget_low_s16(vmovl_s8(vcreate_s8(bit_cast<std::uint32_t>(x)))));
#endif
  }
#else
  static constexpr Array<float, 256> kValues = [] {
    Array<float, 256> values{};
    for (int byte = 0; byte < 0x80; ++byte) {
      const int exponent = byte >> 3;
      const int steps = exponent == 0 ? byte : (8 + byte % 8) << (exponent - 1);
      values[byte] = static_cast<float>(steps) * 0x1p-9F;
      values[0x80 + byte] = -values[byte];
    }
    values[0x7f] = values[0xff] = __builtin_nanf("");
    return values;
  }();

  static Floats widen(Packed x) {
    return [x]<int... kLane>(std::integer_sequence<int, kLane...> /*lanes*/) {
      return Floats{kValues[x[kLane]]...};
    }(std::make_integer_sequence<int, kLanes>{});
  }
#endif

  /// Saturates at ±448.
  static Packed narrow(Floats x) {
    constexpr unsigned kExtraMantissaBits = 23 - 3;
    constexpr unsigned kExtraBias = (127 - 7) << 23;
    constexpr float kAligner = 0x1p14F;  // its last place is the step between subnormals

    const Floats size = min(abs(x), broadcast(device::kLargestE4m3));
    const Words normal = shift_rounding(bit_cast<Words>(size) - kExtraBias, kExtraMantissaBits);
    const Words subnormal = bit_cast<Words>(size + kAligner) - bit_cast<unsigned>(kAligner);
    Words byte = (size < 0x1p-6F ? subnormal : normal) | (bit_cast<Words>(x) >> 24 & 0x80);
    byte = bit_cast<Words>(abs(x)) > 0x7f800000 ? Words{} + 0x7f : byte;
    return __builtin_convertvector(__builtin_convertvector(byte, HalfWords), Packed);
  }
};

struct Boolean {
  std::uint8_t bits;

  using Packed = Bytes;
  static Floats widen(Packed x) {
    const Ints words = __builtin_convertvector(__builtin_convertvector(x, HalfWords), Ints);
    return __builtin_convertvector(words, Floats);
  }
};

/// The next kLanes elements of a row that has `left` more. Lanes past its end are zero.
template <class Element>
Floats load(const Element* from, Index left) {
  if (left >= kLanes) [[likely]] {
    typename Element::Packed whole;
    std::memcpy(&whole, from, sizeof(whole));
    return Element::widen(whole);
  }
  typename Element::Packed part{};
  std::memcpy(&part, from, left * sizeof(Element));
  return Element::widen(part);
}

/// Writes the next kLanes elements of a row that has `left` more, stopping at its end.
template <class Element>
void store(Floats values, Element* to, Index left) {
  const auto packed = Element::narrow(values);
  if (left >= kLanes) [[likely]] {
    std::memcpy(to, &packed, sizeof(packed));
  } else {
    std::memcpy(to, &packed, left * sizeof(Element));
  }
}

// The residuals of device/shared/saved.hpp. On the CPU they lie in the order of their columns.

template <class Element>
inline constexpr device::Element kFormat =
    std::is_same_v<Element, Bf16> ? device::Element::bf16 : device::Element::fp16;

/// A row has room for whole vectors.
template <class Element>
void store_residuals(Floats outputs, std::uint8_t* to) {
  const auto bits = bit_cast<Words>(outputs * device::residual_scale(kFormat<Element>));
  constexpr int kShift = device::residual_shift(kFormat<Element>);
  const Words shifted = (bits + (1U << (kShift - 1))) >> kShift;
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(shifted, HalfWords), Bytes);
  std::memcpy(to, &bytes, sizeof(bytes));
}

/// The values that were rounded to `rounded`.
template <class Element>
Floats unrounded(Floats rounded, const std::uint8_t* residuals) {
  constexpr int kShift = device::residual_shift(kFormat<Element>);
  constexpr float kScale = device::residual_scale(kFormat<Element>);
  Bytes bytes;
  std::memcpy(&bytes, residuals, sizeof(bytes));
  const auto bits = bit_cast<Words>(rounded * kScale);
  const Words wide = __builtin_convertvector(__builtin_convertvector(bytes, HalfWords), Words);
  const Ints steps = bit_cast<Ints>((wide - (bits >> kShift)) << 24) >> 24;
  return bit_cast<Floats>(bits + (bit_cast<Words>(steps) << kShift)) / kScale;
}

}  // namespace tileattn::cpu::TILEATTN_ISA
