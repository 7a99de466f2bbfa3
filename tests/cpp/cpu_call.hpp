// The tensors of one call, for driving the CPU back end with a chosen kernel and thread count.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <random>
#include <variant>
#include <vector>

#include "core/problem.hpp"
#include "cpu/backend.hpp"
#include "cpu/dispatch.hpp"
#include "cpu_instruction_sets.hpp"
#include "reference.hpp"

namespace tileattn::cpu::test {

struct Layout {
  int gap = 0;            ///< unused elements before each row
  bool reversed = false;  ///< negative strides on all the outer axes
};

/// Owns its memory, all of which starts as NaN.
class Tensor {
 public:
  Tensor(DType dtype, const Axes& shape, Layout layout)
      : view_{.dtype = dtype, .shape = shape, .strides = shape, .device = {}} {
    const int last = shape.rank() - 1;
    std::int64_t first = layout.gap;
    std::int64_t size = shape[last] + layout.gap;
    view_.strides[last] = 1;
    for (int axis = last - 1; axis >= 0; --axis) {
      view_.strides[axis] = layout.reversed ? -size : size;
      if (layout.reversed) first += size * (shape[axis] - 1);
      size *= shape[axis];
    }
    const int element_bytes = reference::bytes_of(dtype);
    bytes_.assign(size * element_bytes, std::byte{0xff});
    if (size > 0) view_.data = &bytes_[first * element_bytes];
  }
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  /// Sets each element to `value(index)`.
  template <class Value>
  void fill(Value value) {
    reference::for_each_index(
        view_.shape, [&](const Axes& index) { reference::store(view_, index, value(index)); });
  }

  /// Makes all of it NaN again.
  void spoil() { std::ranges::fill(bytes_, std::byte{0xff}); }

  [[nodiscard]] const View& view() const { return view_; }
  [[nodiscard]] View& view() { return view_; }
  [[nodiscard]] std::vector<double> values() const { return reference::values(view_); }

  /// Gaps included.
  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }

 private:
  View view_;
  std::vector<std::byte> bytes_;
};

/// The rounding step of the manual's accuracy rule, which is all that rounding P and dS may cost.
inline double rounding_step(DType dtype, const std::vector<double>& expected) {
  double largest = 0;
  for (const double want : expected) largest = std::max(largest, std::abs(want));
  return reference::Format::of(dtype).step(1) * largest;
}

/// The manual's accuracy rule, which allows `times` the baseline's error plus one rounding step. It
/// takes the best baseline that there could be: the exact result, rounded once.
inline testing::AssertionResult meets_accuracy_rule(const Tensor& tensor,
                                                    const std::vector<double>& expected,
                                                    DType dtype, double times) {
  const auto format = reference::Format::of(dtype);
  const std::vector<double> actual = tensor.values();
  double error = 0;
  // A saturated softcap's slope cancels to this, and may leave a gradient that is no larger.
  double baseline = 0x1p-24;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double want = expected.at(i);
    error = std::max(error, std::abs(actual[i] - want));  // matches() checks for NaN
    baseline = std::max(baseline, std::abs(format.decode(format.encode(want)) - want));
  }
  const double limit = times * baseline + rounding_step(dtype, expected);
  if (error <= limit) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the error is " << error << ", above " << limit;
}

/// Where all arithmetic is fp32, a result may be off by one rounding to its dtype plus fp32's
/// noise.
inline testing::AssertionResult matches(const Tensor& tensor, const std::vector<double>& expected,
                                        double for_rounded_factors = 0) {
  constexpr double kNoise = 4e-6;
  const auto format = reference::Format::of(tensor.view().dtype);
  const std::vector<double> actual = tensor.values();
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double want = expected[i];
    const double got = actual[i];
    const bool same = got == want || (std::isnan(got) && std::isnan(want));
    const bool close = std::isfinite(want) && want != 0 &&
                       std::abs(got - want) <= format.step(want) / 2 +
                                                   kNoise * std::max(1.0, std::abs(want)) +
                                                   for_rounded_factors;
    if (!same && !close) {
      return testing::AssertionFailure() << "element " << i << " is " << got << ", not " << want;
    }
  }
  return testing::AssertionSuccess();
}

/// Takes a view of (batch, kv_heads).
inline Scale scale_of(const View& view) {
  return {.tensor = {
              .data = view.data, .batch_stride = view.strides[0], .head_stride = view.strides[1]}};
}

inline float scale_at(const Scale& scale, std::int64_t batch, std::int64_t kv_head) {
  const Strided& tensor = scale.tensor;
  if (!tensor) return scale.number;
  return static_cast<const float*>(
      tensor.data)[reference::offset({tensor.batch_stride, tensor.head_stride}, {batch, kv_head})];
}

struct Spec {
  DType dtype = DType::fp32;
  std::int64_t batch = 1;
  std::int64_t seq_q = 1;
  std::int64_t seq_k = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t dim = 32;
  std::int64_t dim_v = dim;
  bool causal = false;
  double scale = 1 / std::sqrt(static_cast<double>(dim));
  Layout layout = {};
  unsigned seed = 0;
  device::Fp8 fp8 = device::Fp8::none;
};

/// The inputs start unit-normal.
struct Call {
  explicit Call(const Spec& s)
      : spec(s),
        q(s.fp8 == device::Fp8::qkv ? DType::e4m3 : s.dtype, {s.batch, s.seq_q, s.heads, s.dim},
          s.layout),
        k(s.fp8 == device::Fp8::none ? s.dtype : DType::e4m3, {s.batch, s.seq_k, s.kv_heads, s.dim},
          s.layout),
        v(k.view().dtype, {s.batch, s.seq_k, s.kv_heads, s.dim_v}, s.layout),
        out(s.dtype, {s.batch, s.seq_q, s.heads, s.dim_v}, s.layout),
        lse(DType::fp32, {s.batch, s.heads, s.seq_q}, s.layout),
        options{.causal = s.causal, .scale = s.scale} {
    std::mt19937 random(s.seed);
    std::normal_distribution<double> normal;
    for (Tensor* input : {&q, &k, &v}) input->fill([&](const Axes&) { return normal(random); });
  }

  /// A tensor for one of the options, which lives as long as the call.
  template <class Value>
  View& operand(DType dtype, const Axes& shape, Value value) {
    operands_.emplace_back(dtype, shape, spec.layout).fill(value);
    return operands_.back().view();
  }

  void drop(double probability, std::int64_t seed) {
    options.dropout = {probability, operand(DType::int64, {1}, [&](const Axes&) { return seed; })};
  }

  [[nodiscard]] Problem problem() const {
    const auto* offset = std::get_if<std::int64_t>(&options.q_offset);
    const auto* offsets = std::get_if<ConstView>(&options.q_offset);
    return {.dtype = spec.dtype,
            .device = {},
            .fp8 = spec.fp8,
            .q_scale = q_scale,
            .k_scale = k_scale,
            .v_scale = v_scale,
            .batch = spec.batch,
            .seq_q = spec.seq_q,
            .seq_k = spec.seq_k,
            .heads = spec.heads,
            .kv_heads = spec.kv_heads,
            .dim = spec.dim,
            .dim_v = spec.dim_v,
            .scale = spec.scale,
            .causal = spec.causal || options.window.right,
            .lookahead = spec.causal ? 0 : options.window.right.value_or(0),
            .lookback = options.window.left,
            .q = rows<const void>(q.view()),
            .k = rows<const void>(k.view()),
            .v = rows<const void>(v.view()),
            .out = rows<void>(out.view()),
            .lse = rows<float>(lse.view(), /*row_axis=*/2, /*head_axis=*/1),
            .softcap = options.softcap.value_or(0),
            .alibi_slopes = strided(options.alibi_slopes, {kBatch, kHead}),
            .sinks = strided(options.sinks, {kHead}),
            .bias = strided(options.bias, {kBatch, kHead, kRow, kKey}),
            .mask = strided(options.mask, {kBatch, kHead, kRow, kKey}),
            .score_mod = options.score_mod.body(),
            .mask_mod = options.mask_mod.body(),
            .dropout = options.dropout ? options.dropout->probability : 0,
            .seed = options.dropout ? static_cast<const std::uint64_t*>(options.dropout->seed.data)
                                    : nullptr,
            .q_offset = offset != nullptr ? std::optional(*offset) : std::nullopt,
            .q_offsets = offsets != nullptr ? strided(*offsets, {kBatch}) : Strided{},
            .key_range = strided(options.key_range, {kBatch, kKey}),
            .batch_invariant = options.batch_invariant};
  }

  void run(const InstructionSet& isa, int threads = 1) const { attention(problem(), isa, threads); }

  [[nodiscard]] reference::Result expected() const {
    reference::Inputs inputs(q.view(), k.view(), v.view(), options);
    if (spec.fp8 != device::Fp8::none) {
      dequantise(inputs.q, q.view().shape, q_scale);
      dequantise(inputs.k, k.view().shape, k_scale);
      dequantise(inputs.v, v.view().shape, v_scale);
    }
    return reference::attention(inputs, options);
  }

  void expect_results(const InstructionSet& isa, const reference::Result& result) const {
    const bool rounds = runs_on_amx(isa, spec.dtype);
    EXPECT_TRUE(matches(out, result.out, rounds ? rounding_step(spec.dtype, result.out) : 0));
    if (rounds) {
      EXPECT_TRUE(meets_accuracy_rule(out, result.out, spec.dtype, 2));
    }
    EXPECT_TRUE(matches(lse, result.lse));
  }

  Spec spec;
  Tensor q, k, v, out, lse;
  AttentionOptions options;
  Scale q_scale, k_scale, v_scale;

 private:
  using Stride = std::int64_t Strided::*;
  static constexpr Stride kBatch = &Strided::batch_stride;
  static constexpr Stride kHead = &Strided::head_stride;
  static constexpr Stride kRow = &Strided::row_stride;
  static constexpr Stride kKey = &Strided::key_stride;

  void dequantise(std::vector<double>& values, const Axes& shape, const Scale& scale) const {
    auto value = values.begin();
    reference::for_each_index(shape, [&](const Axes& at) {
      *value++ *= scale_at(scale, at[0], at[2] * spec.kv_heads / shape[2]);
    });
  }

  static Strided strided(const std::optional<ConstView>& view, std::initializer_list<Stride> axes) {
    if (!view) return {};
    Strided result{.data = view->data, .dtype = view->dtype};
    for (int axis = 0; const Stride stride : axes) result.*stride = view->strides[axis++];
    return result;
  }

  template <class T>
  static Rows<T> rows(const View& view, int row_axis = 1, int head_axis = 2) {
    return {.data = static_cast<T*>(view.data),
            .batch_stride = view.strides[0],
            .row_stride = view.strides[row_axis],
            .head_stride = view.strides[head_axis]};
  }

  std::list<Tensor> operands_;
};

using Offsets = std::vector<std::int64_t>;

/// Takes the rows of a call with a batch of one as packed sequences.
inline Problem packed(const Call& call, const Offsets& queries, const Offsets& keys) {
  Problem problem = call.problem();
  problem.batch = std::ssize(queries) - 1;
  problem.q.batch_stride = problem.k.batch_stride = problem.v.batch_stride = 0;
  problem.out.batch_stride = problem.lse.batch_stride = 0;
  problem.cu_seqlens_q = {.data = queries.data(), .dtype = DType::int64, .batch_stride = 1};
  problem.cu_seqlens_k = {.data = keys.data(), .dtype = DType::int64, .batch_stride = 1};
  return problem;
}

}  // namespace tileattn::cpu::test
