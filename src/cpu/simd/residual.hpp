// The residuals of device/shared/saved.hpp. On the CPU they lie in the order of their columns.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cpu/simd/elements.hpp"
#include "device/shared/saved.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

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
