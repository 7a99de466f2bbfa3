#include "instructions/numbers.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace emulator {
namespace {

struct Format {
  int fraction_bits;
  int bias;

  [[nodiscard]] u32 infinity() const { return (2 * bias + 1) << fraction_bits; }
};

Format format_of(Element element) {
  return element == Element::fp16 ? Format{10, 15} : Format{7, 127};
}

float decode(Format format, u32 bits) {
  const u32 magnitude = bits & 0x7fff;
  const int exponent = std::max(static_cast<int>(magnitude >> format.fraction_bits), 1);
  const u32 significand = magnitude - ((exponent - 1) << format.fraction_bits);
  float value =
      std::ldexp(static_cast<float>(significand), exponent - format.bias - format.fraction_bits);
  if (magnitude >= format.infinity()) value = magnitude == format.infinity() ? INFINITY : NAN;
  return bits == magnitude ? value : -value;
}

/// To nearest, ties to even.
u32 encode(Format format, float value) {
  if (std::isnan(value)) return 0x7fff;
  const u32 bits = std::bit_cast<u32>(value);
  const int exponent = std::max(static_cast<int>(bits >> 23 & 0xff) - 127, 1 - format.bias);
  const auto unit = std::bit_cast<double>((1023L + exponent - format.fraction_bits) << 52);
  // A significand that rounds up to the next power of two carries into the exponent.
  const double magnitude =
      ((exponent + format.bias - 1) << format.fraction_bits) + std::rint(std::abs(value) / unit);
  return (bits >> 16 & 0x8000) | static_cast<u32>(std::min<double>(magnitude, format.infinity()));
}

/// The low bits of a 16-bit format, but for the sign. Their largest pattern is its only NaN.
constexpr Format kAroundE4m3{3, 7};
constexpr u32 kE4m3Nan = 0x7f;

float decode_e4m3(u32 bits) {
  const u32 magnitude = bits & kE4m3Nan;
  if (magnitude == kE4m3Nan) return NAN;
  // The top binade, which the wider format keeps for infinity, is twice the one below.
  const float value = magnitude >= kAroundE4m3.infinity() ? 2 * decode(kAroundE4m3, magnitude - 8)
                                                          : decode(kAroundE4m3, magnitude);
  return bits == magnitude ? value : -value;
}

u32 encode_e4m3(float value) {
  if (std::isnan(value)) return kE4m3Nan;
  const float size = std::min(std::abs(value), tileattn::device::kLargestE4m3);
  const u32 magnitude = size > 128 ? encode(kAroundE4m3, size / 2) + 8 : encode(kAroundE4m3, size);
  return (std::signbit(value) ? 0x80 : 0) | magnitude;
}

std::array<float, 1 << 16> tabulate(Element element) {
  std::array<float, 1 << 16> values{};
  for (u32 bits = 0; bits < 1U << 8 * bytes_of(element); ++bits)
    values[bits] = element == Element::e4m3 ? decode_e4m3(bits) : decode(format_of(element), bits);
  return values;
}

// Filled when the library loads: a fibre's stack has no room for them.
const auto kFp16Values = tabulate(Element::fp16);
const auto kBf16Values = tabulate(Element::bf16);
const auto kE4m3Values = tabulate(Element::e4m3);

}  // namespace

const std::array<float, 1 << 16>& values_of(Element element) {
  if (element == Element::e4m3) return kE4m3Values;
  return element == Element::fp16 ? kFp16Values : kBf16Values;
}

float unpack(Element element, u32 bits) { return values_of(element)[bits]; }

u32 pack(Element element, float first, float second) {
  if (element == Element::e4m3) return encode_e4m3(first) | encode_e4m3(second) << 8;
  return encode(format_of(element), first) | encode(format_of(element), second) << 16;
}

}  // namespace emulator
