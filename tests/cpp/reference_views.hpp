// The elements of views of host memory, as float64.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "tileattn/view.hpp"

namespace tileattn::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// An IEEE-style binary format, written in arithmetic rather than in the kernels' bit tricks.
struct Format {
  int exponent_bits;
  int mantissa_bits;

  static constexpr Format of(DType dtype) {
    if (dtype == DType::e4m3) return {.exponent_bits = 4, .mantissa_bits = 3};
    if (dtype == DType::fp16) return {.exponent_bits = 5, .mantissa_bits = 10};
    return {.exponent_bits = 8, .mantissa_bits = dtype == DType::bf16 ? 7 : 23};
  }

  [[nodiscard]] constexpr int bytes() const { return (1 + exponent_bits + mantissa_bits) / 8; }
  [[nodiscard]] constexpr int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  [[nodiscard]] constexpr std::uint32_t sign_bit() const {
    return 1U << (exponent_bits + mantissa_bits);
  }
  [[nodiscard]] constexpr std::uint32_t infinity() const {
    return sign_bit() - (1U << mantissa_bits);
  }

  /// e4m3 has no infinity: its last binade holds numbers and one NaN, and rounding saturates.
  [[nodiscard]] constexpr bool saturates() const { return bytes() == 1; }

  /// The distance between the format's numbers around a finite x.
  [[nodiscard]] double step(double x) const {
    return std::ldexp(1.0, std::max(std::ilogb(x), min_exponent()) - mantissa_bits);
  }

  [[nodiscard]] double decode(std::uint32_t bits) const {
    if ((bits & sign_bit()) != 0) return -decode(bits ^ sign_bit());
    if (bits == sign_bit() - 1) return kNaN;
    if (bits >= infinity() && !saturates()) return bits == infinity() ? kInfinity : kNaN;
    const std::uint32_t binade = std::max(bits >> mantissa_bits, 1U) - 1;
    const std::uint32_t steps = bits - (binade << mantissa_bits);
    return std::ldexp(steps, static_cast<int>(binade) + min_exponent() - mantissa_bits);
  }

  /// Rounds to nearest even.
  [[nodiscard]] std::uint32_t encode(double x) const {
    if (std::isnan(x)) return sign_bit() - 1;
    if (std::signbit(x)) return sign_bit() | encode(-x);
    if (saturates() && x >= decode(sign_bit() - 2)) return sign_bit() - 2;
    if (!saturates() && x >= std::ldexp(1.0, 2 - min_exponent())) return infinity();
    const std::uint32_t binade = std::max(std::ilogb(x), min_exponent()) - min_exponent();
    return (binade << mantissa_bits) + static_cast<std::uint32_t>(std::nearbyint(x / step(x)));
  }
};

inline int bytes_of(DType dtype) {
  if (dtype == DType::boolean) return 1;
  if (dtype == DType::int32) return 4;
  return dtype == DType::int64 ? 8 : Format::of(dtype).bytes();
}

/// In elements from the view's data. `index` has one number for each axis.
inline std::int64_t offset(const Axes& strides, const Axes& index) {
  std::int64_t sum = 0;
  for (int axis = 0; axis < index.rank(); ++axis) sum += index[axis] * strides[axis];
  return sum;
}

inline double load(const ConstView& view, const Axes& index) {
  const std::int64_t at = offset(view.strides, index);
  const auto as = [&]<class T>(T /*tag*/) { return static_cast<const T*>(view.data)[at]; };
  switch (view.dtype) {
    case DType::boolean:
      return as(std::uint8_t{});
    case DType::int32:
      return as(std::int32_t{});
    case DType::int64:
      return static_cast<double>(as(std::int64_t{}));
    case DType::fp32:
      return as(float{});
    case DType::e4m3:
      return Format::of(view.dtype).decode(as(std::uint8_t{}));
    default:
      return Format::of(view.dtype).decode(as(std::uint16_t{}));
  }
}

/// The index of the element that `index` reads when `shape` is broadcast by NumPy's rules.
inline Axes unbroadcast(const Axes& shape, const Axes& index) {
  Axes own = shape;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    own[axis] = shape[axis] == 1 ? 0 : index[axis + index.rank() - shape.rank()];
  }
  return own;
}

inline double load_broadcast(const ConstView& view, const Axes& index) {
  return load(view, unbroadcast(view.shape, index));
}

/// Rounds to the view's dtype.
inline void store(const View& view, const Axes& index, double value) {
  const std::int64_t at = offset(view.strides, index);
  const auto put = [&]<class T>(T element) { static_cast<T*>(view.data)[at] = element; };
  switch (view.dtype) {
    case DType::boolean:
      return put(static_cast<std::uint8_t>(value));
    case DType::int32:
      return put(static_cast<std::int32_t>(value));
    case DType::int64:
      return put(static_cast<std::int64_t>(value));
    case DType::fp32:
      return put(std::bit_cast<float>(Format::of(view.dtype).encode(value)));
    case DType::e4m3:
      return put(static_cast<std::uint8_t>(Format::of(view.dtype).encode(value)));
    default:
      return put(static_cast<std::uint16_t>(Format::of(view.dtype).encode(value)));
  }
}

/// Calls `visit(index)` for every index of the shape, in row-major order.
template <class Visit>
void for_each_index(const Axes& shape, Visit visit, Axes index = {}, int axis = 0) {
  if (axis == shape.rank()) {
    visit(index);
    return;
  }
  if (axis == 0) index = shape;
  for (index[axis] = 0; index[axis] < shape[axis]; ++index[axis]) {
    for_each_index(shape, visit, index, axis + 1);
  }
}

/// All elements, in row-major order.
inline std::vector<double> values(const ConstView& view) {
  std::vector<double> all;
  for_each_index(view.shape, [&](const Axes& index) { all.push_back(load(view, index)); });
  return all;
}

}  // namespace tileattn::reference
