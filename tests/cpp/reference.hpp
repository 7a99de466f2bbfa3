// Plain attention in float64 over views of host memory: the specification that kernels are held to.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <variant>
#include <vector>

#include "device/shared/dropout.hpp"
#include "tileattn/attention.hpp"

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

struct Result {
  std::vector<double> out;  ///< row-major (batch, seq_q, heads, dim_v)
  std::vector<double> lse;  ///< row-major (batch, heads, seq_q)
  /// The two terms of the LSE, of which a huge first one would swallow the second.
  std::vector<std::pair<double, double>> lse_terms = {};
};

/// Takes the scaled product at (batch, head, query, key), whose query stands at `position`.
inline double score(double product, const Axes& index, std::int64_t position,
                    const AttentionOptions& options) {
  const std::int64_t b = index[0];
  const std::int64_t j = index[3];
  const auto& [left, right] = options.window;
  const auto& range = options.key_range;
  if ((options.causal && j > position) || (left && j < position - *left) ||
      (right && j > position + *right) ||
      (options.mask && load_broadcast(*options.mask, index) == 0) ||
      (range && (j < load(*range, {b, 0}) || j >= load(*range, {b, 1})))) {
    return -kInfinity;
  }
  if (options.softcap) product = *options.softcap * std::tanh(product / *options.softcap);
  if (options.alibi_slopes) {
    product -= load_broadcast(*options.alibi_slopes, {b, index[1]}) * std::abs(position - j);
  }
  return options.bias ? product + load_broadcast(*options.bias, index) : product;
}

inline std::int64_t q_offset(const AttentionOptions& options, std::int64_t b, std::int64_t usual) {
  if (const auto* number = std::get_if<std::int64_t>(&options.q_offset)) return *number;
  const auto* each = std::get_if<ConstView>(&options.q_offset);
  return each != nullptr ? static_cast<std::int64_t>(load_broadcast(*each, {b})) : usual;
}

/// What dropout multiplies the probability at (batch, head, query, key) by.
inline double dropout_gain(const AttentionOptions& options, const Axes& index) {
  if (!options.dropout || options.dropout->probability == 0) return 1;
  const auto& [probability, seed] = *options.dropout;
  const auto at = [&](int axis) { return static_cast<std::uint32_t>(index[axis]); };
  const device::DropoutDraws draws(*static_cast<const std::uint64_t*>(seed.data), at(0), at(1));
  const bool keeps =
      probability < 1 && device::DropoutRate::of(probability).keeps(draws(at(2), at(3)));
  return keeps ? 1 / (1 - probability) : 0;
}

inline double dot(const double* a, const double* b, std::int64_t size) {
  double sum = 0;
  for (std::int64_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

inline void add_multiple(double* to, double factor, const double* from, std::int64_t size) {
  for (std::int64_t i = 0; i < size; ++i) to[i] += factor * from[i];
}

/// The inputs of a call as row-major doubles.
struct Inputs {
  Inputs(const ConstView& q_view, const ConstView& k_view, const ConstView& v_view,
         const AttentionOptions& options)
      : batch(q_view.shape[0]),
        seq_q(q_view.shape[1]),
        heads(q_view.shape[2]),
        dim(q_view.shape[3]),
        seq_k(k_view.shape[1]),
        kv_heads(k_view.shape[2]),
        dim_v(v_view.shape[3]),
        scale(options.scale.value_or(1 / std::sqrt(static_cast<double>(dim)))),
        q(values(q_view)),
        k(values(k_view)),
        v(values(v_view)) {}

  [[nodiscard]] std::int64_t q_row(std::int64_t b, std::int64_t i, std::int64_t h) const {
    return (b * seq_q + i) * heads + h;
  }
  [[nodiscard]] std::int64_t kv_row(std::int64_t b, std::int64_t j, std::int64_t h) const {
    return (b * seq_k + j) * kv_heads + h / (heads / kv_heads);
  }
  [[nodiscard]] std::int64_t lse_row(std::int64_t b, std::int64_t i, std::int64_t h) const {
    return (b * heads + h) * seq_q + i;
  }
  [[nodiscard]] double scaled_product(std::int64_t q_row, std::int64_t kv_row) const {
    return scale * dot(&q[q_row * dim], &k[kv_row * dim], dim);
  }

  std::int64_t batch, seq_q, heads, dim, seq_k, kv_heads, dim_v;
  double scale;
  std::vector<double> q, k, v;
};

inline Result attention(const Inputs& in, const AttentionOptions& options) {
  Result result{.out = std::vector<double>(in.batch * in.seq_q * in.heads * in.dim_v),
                .lse = std::vector<double>(in.batch * in.heads * in.seq_q)};
  result.lse_terms.resize(result.lse.size());
  for_each_index({in.batch, in.seq_q, in.heads}, [&](const Axes& index) {
    const std::int64_t b = index[0];
    const std::int64_t i = index[1];
    const std::int64_t h = index[2];
    const std::int64_t row = in.q_row(b, i, h);
    const std::int64_t position = i + q_offset(options, b, in.seq_k - in.seq_q);
    const double sink = options.sinks ? load(*options.sinks, {h}) : -kInfinity;

    std::vector<double> scores(in.seq_k);
    double largest = std::max(sink, std::numeric_limits<double>::lowest());
    for (std::int64_t j = 0; j < in.seq_k; ++j) {
      scores[j] =
          score(in.scaled_product(row, in.kv_row(b, j, h)), {b, h, i, j}, position, options);
      largest = std::max(largest, scores[j]);
    }

    double total = std::exp(sink - largest);
    for (const double logit : scores) total += std::exp(logit - largest);
    result.lse[in.lse_row(b, i, h)] = largest + std::log(total);
    result.lse_terms[in.lse_row(b, i, h)] = {largest, std::log(total)};
    for (std::int64_t j = 0; j < in.seq_k; ++j) {
      if (scores[j] == -kInfinity) continue;
      double probability = std::exp(scores[j] - largest) / total;
      if (options.dropout) probability *= dropout_gain(options, {b, h, i, j});
      add_multiple(&result.out[row * in.dim_v], probability, &in.v[in.kv_row(b, j, h) * in.dim_v],
                   in.dim_v);
    }
  });
  return result;
}

inline Result attention(const ConstView& q, const ConstView& k, const ConstView& v,
                        const AttentionOptions& options = {}) {
  return attention(Inputs(q, k, v, options), options);
}

/// Each is row-major in the shape of its tensor, and empty if there is none.
struct Gradients {
  std::vector<double> q, k, v, bias, sinks;
};

/// `d_result` is the loss's gradient with respect to `result`, which may be that of a merge.
inline Gradients attention_backward(const ConstView& q, const ConstView& k, const ConstView& v,
                                    const AttentionOptions& options, const Result& result,
                                    const Result& d_result) {
  const Inputs in(q, k, v, options);
  Gradients d{.q = std::vector<double>(in.q.size()),
              .k = std::vector<double>(in.k.size()),
              .v = std::vector<double>(in.v.size()),
              .bias = std::vector<double>(options.bias ? values(*options.bias).size() : 0),
              .sinks = std::vector<double>(options.sinks ? in.heads : 0)};
  const ConstView d_bias =
      ConstView::contiguous(nullptr, DType::fp32, options.bias ? options.bias->shape : Axes{});

  for_each_index({in.batch, in.seq_q, in.heads}, [&](const Axes& index) {
    const std::int64_t b = index[0];
    const std::int64_t i = index[1];
    const std::int64_t h = index[2];
    const std::int64_t row = in.q_row(b, i, h);
    const std::int64_t position = i + q_offset(options, b, in.seq_k - in.seq_q);
    const auto [largest, log_total] = result.lse_terms[in.lse_row(b, i, h)];
    if (log_total == -kInfinity) return;
    const double* d_out = &d_result.out[row * in.dim_v];
    const double delta =
        dot(d_out, &result.out[row * in.dim_v], in.dim_v) - d_result.lse[in.lse_row(b, i, h)];
    if (options.sinks)
      d.sinks[h] -= std::exp(load(*options.sinks, {h}) - largest - log_total) * delta;

    for (std::int64_t j = 0; j < in.seq_k; ++j) {
      const Axes place{b, h, i, j};
      const std::int64_t key = in.kv_row(b, j, h);
      const double product = in.scaled_product(row, key);
      const double logit = score(product, place, position, options);
      if (logit == -kInfinity) continue;
      const double probability = std::exp(logit - largest - log_total);
      const double gain = dropout_gain(options, place);
      const double d_score =
          probability * (gain * dot(d_out, &in.v[key * in.dim_v], in.dim_v) - delta);
      if (options.bias) d.bias[offset(d_bias.strides, unbroadcast(d_bias.shape, place))] += d_score;

      const double cap_slope =
          options.softcap ? std::pow(std::cosh(product / *options.softcap), -2) : 1;
      const double d_product = d_score * cap_slope * in.scale;
      add_multiple(&d.q[row * in.dim], d_product, &in.k[key * in.dim], in.dim);
      add_multiple(&d.k[key * in.dim], d_product, &in.q[row * in.dim], in.dim);
      add_multiple(&d.v[key * in.dim_v], probability * gain, d_out, in.dim_v);
    }
  });
  return d;
}

}  // namespace tileattn::reference
