// The tensors of a forward and a backward call, which run with a chosen kernel and thread count.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <deque>
#include <optional>
#include <random>
#include <vector>

#include "core/validate/attention.hpp"
#include "core/views.hpp"
#include "cpu/backend.hpp"
#include "cpu_call.hpp"
#include "reference.hpp"

namespace tileattn::cpu::test {

/// Where all arithmetic is fp32, a gradient may be off by one rounding to its dtype plus the noise
/// of its largest terms: that of fp32, and of what the output's residual leaves out. A zero must be
/// exact.
inline testing::AssertionResult matches(const Tensor& tensor, const std::vector<double>& expected,
                                        DType inputs, bool rounds_factors = false) {
  using reference::Format;
  const double noise = 4e-6 + Format::of(inputs).step(1) / 64;
  const double for_rounded_factors = rounds_factors ? rounding_step(inputs, expected) : 0;
  const Format format = Format::of(tensor.view().dtype);
  const std::vector<double> actual = tensor.values();
  double largest = 1;
  for (const double want : expected) largest = std::max(largest, std::abs(want));
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double want = expected.at(i);
    const double limit =
        want == 0 ? 0 : format.step(want) / 2 + noise * largest + for_rounded_factors;
    if (!(std::abs(actual[i] - want) <= limit)) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << want;
    }
  }
  return rounds_factors ? meets_accuracy_rule(tensor, expected, inputs, 3)
                        : testing::AssertionSuccess();
}

/// The gradients of `out` and of the LSE start unit-normal.
struct Step : Call {
  explicit Step(const Spec& s)
      : Call(s),
        d_out(s.dtype, out.view().shape, s.layout),
        d_lse(DType::fp32, lse.view().shape, s.layout),
        d_q(s.dtype, q.view().shape, s.layout),
        d_k(s.dtype, k.view().shape, s.layout),
        d_v(s.dtype, v.view().shape, s.layout) {
    std::mt19937 random(s.seed + 1000);
    std::normal_distribution<double> normal;
    for (Tensor* given : {&d_out, &d_lse}) given->fill([&](const Axes&) { return normal(random); });
  }

  void forward(const InstructionSet& isa, int threads = 1) {
    const ConstView q_view = given(q);
    const ConstView k_view = given(k);
    const ConstView v_view = given(v);
    saved.resize(saved_bytes(q_view, v_view));
    options.saved = saved;
    AttentionOptions with_lse = options;
    with_lse.lse = given(lse);
    const Inputs inputs{q_view, k_view, v_view, with_lse, packing ? &*packing : nullptr};
    Problem checked = check_inputs(inputs);
    check_outputs(checked, inputs, given(out));
    if (!checked.empty()) attention(checked, isa, threads);
  }

  /// Makes the gradients NaN. The bias, the sinks and the floats that a score_mod captures get one
  /// if they are there.
  BackwardTensors fresh_tensors() {
    for (Tensor* gradient : {&d_q, &d_k, &d_v}) gradient->spoil();
    BackwardTensors tensors{.q = given(q),
                            .k = given(k),
                            .v = given(v),
                            .out = given(out),
                            .lse = given(lse),
                            .d_out = given(d_out),
                            .d_lse = given(d_lse),
                            .d_q = given(d_q),
                            .d_k = given(d_k),
                            .d_v = given(d_v)};
    if (const auto& bias = options.bias) {
      tensors.d_bias = d_bias.emplace(bias->dtype, bias->shape, spec.layout).view();
    }
    if (const auto& sinks = options.sinks) {
      tensors.d_sinks = d_sinks.emplace(sinks->dtype, sinks->shape, spec.layout).view();
    }
    d_captured.clear();
    captured_views_.clear();
    for (const ConstView& array : options.score_mod.arrays()) {
      std::optional<Tensor>& gradient = d_captured.emplace_back();
      if (is_floating_point(array.dtype)) gradient.emplace(DType::fp32, array.shape, Layout{});
      captured_views_.push_back(gradient ? std::optional(gradient->view()) : std::nullopt);
    }
    tensors.d_captured = captured_views_;
    return tensors;
  }

  void backward(const InstructionSet& isa, int threads = 1) {
    const BackwardTensors tensors = fresh_tensors();
    cpu::backward(check_backward({tensors, options, packing ? &*packing : nullptr}), isa, threads);
  }

  [[nodiscard]] reference::Gradients expected_gradients(const reference::Result& result) const {
    return reference::attention_backward(q.view(), k.view(), v.view(), options, result,
                                         {.out = d_out.values(), .lse = d_lse.values()});
  }

  void expect_gradients(const InstructionSet& isa, const reference::Gradients& expected) const {
    const bool rounds = runs_on_amx(isa, spec.dtype);
    EXPECT_TRUE(matches(d_q, expected.q, spec.dtype, rounds));
    EXPECT_TRUE(matches(d_k, expected.k, spec.dtype, rounds));
    EXPECT_TRUE(matches(d_v, expected.v, spec.dtype, rounds));
    EXPECT_TRUE(!d_bias ? testing::AssertionSuccess()
                        : matches(*d_bias, expected.bias, spec.dtype, rounds));
    EXPECT_TRUE(!d_sinks ? testing::AssertionSuccess()
                         : matches(*d_sinks, expected.sinks, spec.dtype, rounds));
    for (std::size_t n = 0; n < d_captured.size(); ++n) {
      EXPECT_TRUE(!d_captured[n]
                      ? testing::AssertionSuccess()
                      : matches(*d_captured[n], expected.captured.at(n), spec.dtype, rounds));
    }
  }

  Tensor d_out, d_lse, d_q, d_k, d_v;
  std::optional<Tensor> d_bias, d_sinks;
  std::deque<std::optional<Tensor>> d_captured;
  std::vector<std::byte> saved;
  /// With one, the tensors must have a batch of 1, and are passed without that axis.
  std::optional<Packing> packing;

 private:
  [[nodiscard]] View given(const Tensor& tensor) const {
    View view = tensor.view();
    if (packing) {
      for (Axes* axes : {&view.shape, &view.strides}) {
        *axes = Axes(std::span(axes->begin() + 1, axes->end()));
      }
    }
    return view;
  }

  std::vector<std::optional<View>> captured_views_;
};

}  // namespace tileattn::cpu::test
