// Plain attention in float64 over views of host memory: the specification that kernels are held to.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <variant>
#include <vector>

#include "device/shared/dropout.hpp"
#include "reference_function.hpp"
#include "reference_views.hpp"
#include "tileattn/attention.hpp"

namespace tileattn::reference {

struct Result {
  std::vector<double> out;  ///< row-major (batch, seq_q, heads, dim_v)
  std::vector<double> lse;  ///< row-major (batch, heads, seq_q)
  /// The two terms of the LSE, of which a huge first one would swallow the second.
  std::vector<std::pair<double, double>> lse_terms = {};
};

// These three take the score at (batch, head, query, key), whose query stands at `position`.

inline bool is_hidden(const Axes& index, std::int64_t position, const AttentionOptions& options) {
  const std::int64_t b = index[0];
  const std::int64_t j = index[3];
  const Function& mask_mod = options.block_mask ? options.block_mask->function() : options.mask_mod;
  const auto& [left, right] = options.window;
  const auto& range = options.key_range;
  return (options.causal && j > position) || (left && j < position - *left) ||
         (right && j > position + *right) ||
         (options.mask && load_broadcast(*options.mask, index) == 0) ||
         (range && (j < load(*range, {b, 0}) || j >= load(*range, {b, 1}))) ||
         (mask_mod && evaluate(mask_mod, {index, position}).whole == 0);
}

/// What a score_mod is given, for a scaled product.
inline double biased(double product, const Axes& index, std::int64_t position,
                     const AttentionOptions& options) {
  if (options.softcap) product = *options.softcap * std::tanh(product / *options.softcap);
  if (options.alibi_slopes) {
    product -=
        load_broadcast(*options.alibi_slopes, {index[0], index[1]}) * std::abs(position - index[3]);
  }
  return options.bias ? product + load_broadcast(*options.bias, index) : product;
}

inline double score(double product, const Axes& index, std::int64_t position,
                    const AttentionOptions& options) {
  if (is_hidden(index, position, options)) return -kInfinity;
  const double logit = biased(product, index, position, options);
  return options.score_mod ? evaluate(options.score_mod, {index, position, logit}).real : logit;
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
  std::vector<std::vector<double>> captured = {};  ///< for each of score_mod.arrays()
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
  for (const ConstView& array : options.score_mod.arrays())
    d.captured.emplace_back(values(array).size());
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
      double d_score = probability * (gain * dot(d_out, &in.v[key * in.dim_v], in.dim_v) - delta);
      if (options.score_mod) {
        const Derivatives of_mod = differentiate(
            options.score_mod, {place, position, biased(product, place, position, options)});
        for (const auto& [entry, partial] : of_mod.partials)
          d.captured[entry.array][entry.number] += d_score * partial;
        d_score *= of_mod.slope;
      }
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
