// Plain attention in float64 over views of host memory: the specification that kernels are held to.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <variant>
#include <vector>

#include "tileattn/attention.hpp"

namespace tileattn::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// An IEEE-style binary format, written in arithmetic rather than in the kernels' bit tricks.
struct Format {
  int exponent_bits;
  int mantissa_bits;

  static constexpr Format of(DType dtype) {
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

  /// The distance between the format's numbers around a finite x.
  [[nodiscard]] double step(double x) const {
    return std::ldexp(1.0, std::max(std::ilogb(x), min_exponent()) - mantissa_bits);
  }

  [[nodiscard]] double decode(std::uint32_t bits) const {
    if ((bits & sign_bit()) != 0) return -decode(bits ^ sign_bit());
    if (bits >= infinity()) return bits == infinity() ? kInfinity : kNaN;
    const std::uint32_t binade = std::max(bits >> mantissa_bits, 1U) - 1;
    const std::uint32_t steps = bits - (binade << mantissa_bits);
    return std::ldexp(steps, static_cast<int>(binade) + min_exponent() - mantissa_bits);
  }

  /// Rounds to nearest even.
  [[nodiscard]] std::uint32_t encode(double x) const {
    if (std::isnan(x)) return sign_bit() - 1;
    if (std::signbit(x)) return sign_bit() | encode(-x);
    if (x >= std::ldexp(1.0, 2 - min_exponent())) return infinity();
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
    default:
      return Format::of(view.dtype).decode(as(std::uint16_t{}));
  }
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

struct Result {
  std::vector<double> out;  ///< row-major (batch, seq_q, heads, dim_v)
  std::vector<double> lse;  ///< row-major (batch, heads, seq_q)
};

/// Takes the scaled product at (batch, head, query, key), whose query stands at `position`.
inline double score(double product, const Axes& index, std::int64_t position,
                    const AttentionOptions& options) {
  const std::int64_t b = index[0];
  const std::int64_t j = index[3];
  const auto& [left, right] = options.window;
  const auto& range = options.key_range;
  if ((options.causal && j > position) || (left && j < position - *left) ||
      (right && j > position + *right) || (options.mask && load(*options.mask, index) == 0) ||
      (range && (j < load(*range, {b, 0}) || j >= load(*range, {b, 1})))) {
    return -kInfinity;
  }
  if (options.softcap) product = *options.softcap * std::tanh(product / *options.softcap);
  if (options.alibi_slopes) {
    product -= load(*options.alibi_slopes, {b, index[1]}) * std::abs(position - j);
  }
  return options.bias ? product + load(*options.bias, index) : product;
}

inline std::int64_t q_offset(const AttentionOptions& options, std::int64_t b, std::int64_t usual) {
  if (const auto* number = std::get_if<std::int64_t>(&options.q_offset)) return *number;
  const auto* each = std::get_if<ConstView>(&options.q_offset);
  return each != nullptr ? static_cast<std::int64_t>(load(*each, {b})) : usual;
}

/// The options' tensors must have all their axes at full length: broadcast with strides of 0.
inline Result attention(const ConstView& q, const ConstView& k, const ConstView& v,
                        const AttentionOptions& options = {}) {
  const std::int64_t batch = q.shape[0];
  const std::int64_t seq_q = q.shape[1];
  const std::int64_t heads = q.shape[2];
  const std::int64_t dim = q.shape[3];
  const std::int64_t seq_k = k.shape[1];
  const std::int64_t kv_heads = k.shape[2];
  const std::int64_t dim_v = v.shape[3];
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(dim)));
  const std::vector<double> all_q = values(q);
  const std::vector<double> all_k = values(k);
  const std::vector<double> all_v = values(v);

  Result result{.out = std::vector<double>(batch * seq_q * heads * dim_v),
                .lse = std::vector<double>(batch * heads * seq_q)};
  for_each_index({batch, seq_q, heads}, [&](const Axes& index) {
    const std::int64_t b = index[0];
    const std::int64_t i = index[1];
    const std::int64_t h = index[2];
    const std::int64_t row = (b * seq_q + i) * heads + h;
    const auto kv_row = [&](std::int64_t j) {
      return (b * seq_k + j) * kv_heads + h / (heads / kv_heads);
    };
    const std::int64_t position = i + q_offset(options, b, seq_k - seq_q);
    const double sink = options.sinks ? load(*options.sinks, {h}) : -kInfinity;

    std::vector<double> scores(seq_k);
    double largest = std::max(sink, std::numeric_limits<double>::lowest());
    for (std::int64_t j = 0; j < seq_k; ++j) {
      double product = 0;
      for (std::int64_t d = 0; d < dim; ++d)
        product += all_q[row * dim + d] * all_k[kv_row(j) * dim + d];
      scores[j] = score(scale * product, {b, h, i, j}, position, options);
      largest = std::max(largest, scores[j]);
    }

    double total = std::exp(sink - largest);
    for (const double logit : scores) total += std::exp(logit - largest);
    result.lse[(b * heads + h) * seq_q + i] = largest + std::log(total);

    for (std::int64_t j = 0; j < seq_k; ++j) {
      if (scores[j] == -kInfinity) continue;
      const double weight = std::exp(scores[j] - largest) / total;
      for (std::int64_t d = 0; d < dim_v; ++d)
        result.out[row * dim_v + d] += weight * all_v[kv_row(j) * dim_v + d];
    }
  });
  return result;
}

}  // namespace tileattn::reference
