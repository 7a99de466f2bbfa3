// The backward pass of each instruction set that this machine runs, against the float64 reference.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "cpu_random_features.hpp"
#include "cpu_training_step.hpp"

namespace tileattn::cpu::test {
namespace {

using reference::Gradients;
using reference::kNaN;

constexpr std::array kDTypes{DType::fp32, DType::fp16, DType::bf16};

// One length for the forward's kernel of few queries, and one for its kernel of many.
constexpr std::array kQueryCounts{2, 50};

Gradients expected_of(const Step& step) { return step.expected_gradients(step.expected()); }

void check_backward(Step& step, const Gradients& expected) {
  for (const InstructionSet* isa : tested_instruction_sets()) {
    SCOPED_TRACE(isa->name);
    step.backward(*isa);
    step.expect_gradients(*isa, expected);
  }
}

void check(Step& step) {
  const Gradients expected = expected_of(step);
  for (const InstructionSet* isa : tested_instruction_sets()) {
    SCOPED_TRACE(isa->name);
    step.forward(*isa);
    step.backward(*isa);
    step.expect_gradients(*isa, expected);
  }
}

double wave(const Axes& index) {
  double phase = 0;
  for (const std::int64_t i : index) phase = phase * 1.7 + static_cast<double>(i + 1);
  return std::sin(phase);
}

void add_bias(Step& step, const Axes& shape) {
  step.options.bias = step.operand(step.spec.dtype, shape, wave);
}

void add_sinks(Step& step) {
  step.options.sinks = step.operand(DType::fp32, {step.spec.heads}, wave);
}

/// Bit `axis` of `summed` gives that axis of the scores a size of 1.
Axes bias_shape(const Spec& spec, unsigned summed) {
  Axes shape{spec.batch, spec.heads, spec.seq_q, spec.seq_k};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if ((summed >> axis & 1) != 0) shape[axis] = 1;
  }
  return shape;
}

View integers(Step& step, const std::vector<std::int64_t>& entries) {
  return step.operand(DType::int64, {std::ssize(entries)},
                      [&](const Axes& index) { return entries[index[0]]; });
}

/// Sets the rows of axis 1 from `begin` up to `end` to NaN.
void spoil_rows(Tensor& tensor, std::int64_t begin, std::int64_t end) {
  tensor.fill([&](const Axes& index) {
    return index[1] >= begin && index[1] < end ? kNaN : reference::load(tensor.view(), index);
  });
}

bool is_finite(const Tensor& tensor) {
  return std::ranges::all_of(tensor.values(), [](double x) { return std::isfinite(x); });
}

TEST(Reference, GradientsMatchFiniteDifferences) {
  Step step({.batch = 2,
             .seq_q = 4,
             .seq_k = 5,
             .heads = 4,
             .kv_heads = 2,
             .dim = 3,
             .dim_v = 2,
             .causal = true,
             .scale = -0.7});
  step.options.window.left = 2;
  step.options.softcap = 2;
  step.options.alibi_slopes = step.operand(DType::fp32, {4}, wave);
  step.options.mask = step.operand(DType::boolean, {2, 1, 4, 5},
                                   [](const Axes& index) { return wave(index) < 0.8; });
  const View bias = step.operand(DType::fp32, {4, 1, 5}, wave);
  const View sinks = step.operand(DType::fp32, {4}, wave);
  step.options.bias = bias;
  step.options.sinks = sinks;
  step.drop(0.3, 5);

  const std::vector<double> d_out = step.d_out.values();
  const std::vector<double> d_lse = step.d_lse.values();
  const auto check_slopes = [&](const View& input, const std::vector<double>& gradient) {
    std::size_t element = 0;
    reference::for_each_index(input.shape, [&](const Axes& index) {
      const auto place_and_loss = [&](double x) {
        reference::store(input, index, x);
        const reference::Result result = step.expected();
        return std::pair(reference::load(input, index),
                         reference::dot(result.out.data(), d_out.data(), std::ssize(d_out)) +
                             reference::dot(result.lse.data(), d_lse.data(), std::ssize(d_lse)));
      };
      const double middle = reference::load(input, index);
      const auto [left, left_loss] = place_and_loss(middle - 1e-4);
      const auto [right, right_loss] = place_and_loss(middle + 1e-4);
      reference::store(input, index, middle);
      EXPECT_NEAR(gradient.at(element++), (right_loss - left_loss) / (right - left), 1e-6);
    });
  };
  const Gradients gradients = step.expected_gradients(step.expected());
  check_slopes(step.q.view(), gradients.q);
  check_slopes(step.k.view(), gradients.k);
  check_slopes(step.v.view(), gradients.v);
  check_slopes(bias, gradients.bias);
  check_slopes(sinks, gradients.sinks);
}

Spec random_spec(unsigned seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
  const auto coin = [&] { return up_to(2) == 1; };
  const auto rarely = [&] { return up_to(4) == 1; };
  const std::int64_t kv_heads = up_to(2);
  return {.dtype = kDTypes[seed % kDTypes.size()],
          .batch = up_to(2),
          .seq_q = coin() ? up_to(6) : up_to(120),
          .seq_k = coin() ? up_to(20) : up_to(280),
          .heads = kv_heads * up_to(3),
          .kv_heads = kv_heads,
          .dim = rarely() ? up_to(140) : up_to(18),
          .dim_v = rarely() ? up_to(140) : up_to(18),
          .causal = coin(),
          .layout = {.gap = up_to(3) - 1, .reversed = coin()},
          .seed = seed};
}

TEST(CpuBackward, MatchesTheReferenceWithRandomFeatures) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Step step(random_spec(seed));
    if (seed % 4 != 0) add_random_features(step);
    if (step.options.bias) add_bias(step, bias_shape(step.spec, seed / 3));
    check(step);
  }
}

TEST(CpuBackward, MatchesTheReferenceOverSeveralTasksAndTiles) {
  for (const bool has_window : {false, true}) {
    Step step({.seq_q = 410, .seq_k = 300, .dim = 5, .causal = true});
    if (has_window) step.options.window.left = 70;
    check(step);
  }
}

TEST(CpuBackward, RunsThroughThePublicFunctionsWithoutOptionalTensors) {
  Step step({.seq_q = 9, .seq_k = 12, .heads = 2, .dim = 4});
  add_sinks(step);
  step.d_lse.fill([](const Axes&) { return 0; });
  step.forward(fastest());
  const Gradients expected = expected_of(step);
  for (const bool is_packed : {false, true}) {
    if (is_packed) step.packing = {integers(step, {0, 9}), integers(step, {0, 12})};
    BackwardTensors tensors = step.fresh_tensors();
    tensors.d_lse.reset();
    tensors.d_sinks.reset();
    step.d_sinks.reset();
    step.options.saved = {};
    if (is_packed) {
      attention_varlen_backward(tensors, *step.packing, step.options);
    } else {
      attention_backward(tensors, step.options);
    }
    step.expect_gradients(fastest(), expected);
  }
}

TEST(CpuBackward, SumsTheBiasGradientOverEveryChoiceOfAxes) {
  const Spec spec{.batch = 2, .seq_q = 3, .seq_k = 131, .heads = 4, .kv_heads = 2, .dim = 2};
  for (unsigned summed = 0; summed < 16; ++summed) {
    SCOPED_TRACE(testing::Message() << "axes " << summed);
    Step step(spec);
    add_bias(step, bias_shape(spec, summed));
    check(step);
  }
  for (const Axes& lacking_axes : {Axes{131}, Axes{3, 131}, Axes{4, 1, 131}}) {
    Step step(spec);
    add_bias(step, lacking_axes);
    check(step);
  }
}

TEST(CpuBackward, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Spec spec{.batch = 2, .seq_q = 200, .seq_k = 160, .heads = 2, .dim = 16, .causal = true};
  // Summed over the batch and heads, over queries, and over keys.
  for (const unsigned summed : {0b0011, 0b0100, 0b1001}) {
    Step step(spec);
    add_bias(step, bias_shape(spec, summed));
    add_sinks(step);
    step.forward(fastest());
    const auto bits_on = [&](int threads) {
      step.backward(fastest(), threads);
      return std::array{step.d_q.bytes(), step.d_k.bytes(), step.d_v.bytes(), step.d_bias->bytes(),
                        step.d_sinks->bytes()};
    };
    const auto alone = bits_on(1);
    for (const int threads : {2, 5}) {
      EXPECT_TRUE(bits_on(threads) == alone) << threads << " threads";
    }
  }
}

TEST(CpuBackward, GivesEachPartOfAMergeItsOwnGradients) {
  Step step({.seq_q = 30, .seq_k = 40, .dim = 8, .causal = true});
  step.forward(fastest());
  const reference::Result whole = step.expected();
  Gradients own = step.expected_gradients(whole);
  std::vector<double> d_q(own.q.size());

  const std::vector<double> whole_d_q = own.q;
  const std::vector<double> whole_d_k = own.k;
  for (const auto& [begin, end] : {std::pair(0, 25), std::pair(25, 40)}) {
    step.options.key_range = step.operand(
        DType::int32, {1, 2}, [&](const Axes& index) { return index[1] == 0 ? begin : end; });
    own = step.expected_gradients(whole);
    step.forward(fastest());  // which saves for the part
    step.out.fill([&, i = 0](const Axes&) mutable { return whole.out[i++]; });
    step.lse.fill([&, i = 0](const Axes&) mutable { return whole.lse[i++]; });
    check_backward(step, own);
    for (int i = begin * 8; i < end * 8; ++i) EXPECT_EQ(own.k[i], whole_d_k[i]);
    reference::add_multiple(d_q.data(), 1, own.q.data(), std::ssize(d_q));
  }
  for (std::size_t i = 0; i < d_q.size(); ++i) EXPECT_NEAR(d_q[i], whole_d_q[i], 1e-12);
}

TEST(CpuBackward, IgnoresGarbageInKeysOutOfRangeAndInRowsThatSeeNothing) {
  Step step({.seq_q = 60, .seq_k = 200, .dim = 8, .causal = true});
  step.options.q_offset = 130;
  step.options.key_range = step.operand(
      DType::int32, {1, 2}, [](const Axes& index) { return index[1] == 0 ? 135 : 180; });
  // The first 5 queries stand before the range, and the next 3 are masked.
  step.options.mask =
      step.operand(DType::boolean, {60, 1}, [](const Axes& index) { return index[0] >= 8; });
  step.forward(fastest());
  const Gradients expected = expected_of(step);
  for (Tensor* tensor : {&step.k, &step.v}) {
    spoil_rows(*tensor, 0, 135);
    spoil_rows(*tensor, 180, 200);
  }
  for (Tensor* tensor : {&step.q, &step.out, &step.d_out}) spoil_rows(*tensor, 0, 8);
  check_backward(step, expected);
}

TEST(CpuBackward, CarriesANaNQueryToItsOwnRowOfTheQueryGradient) {
  Step step({.seq_q = 50, .seq_k = 20, .dim = 4});
  spoil_rows(step.q, 9, 10);
  step.forward(fastest());
  step.backward(fastest());
  const std::vector<double> d_q = step.d_q.values();
  for (std::size_t i = 0; i < d_q.size(); ++i) EXPECT_EQ(std::isnan(d_q[i]), i / 4 == 9) << i;
  EXPECT_FALSE(is_finite(step.d_v));
}

TEST(CpuBackward, ZeroesTheGradientsOfEmptyProblems) {
  for (const Spec& spec : {Spec{.batch = 0, .seq_q = 3, .seq_k = 4}, Spec{.seq_q = 0, .seq_k = 4},
                           Spec{.seq_q = 3, .seq_k = 0}, Spec{.seq_q = 3, .seq_k = 4, .heads = 0},
                           Spec{.seq_q = 3, .seq_k = 4, .heads = 0, .kv_heads = 0}}) {
    for (const unsigned summed : {0b0011, 0b0111, 0b1111}) {
      Step step(spec);
      add_bias(step, bias_shape(spec, summed));
      add_sinks(step);
      check(step);
    }
  }
}

TEST(CpuBackward, TakesAnyScaleAndDropsEverything) {
  for (const double scale : {0.0, -0.2, 1e-35}) {
    Step step({.seq_q = 30, .seq_k = 40, .causal = true, .scale = scale});
    check(step);
    step.drop(1, 3);
    check(step);
  }
}

TEST(CpuBackward, GivesADominantKeyAtAHugeLogitAProbabilityOfExactlyOne) {
  for (const InstructionSet* isa : tested_instruction_sets()) {
    for (const int seq_q : kQueryCounts) {
      for (const bool has_bias : {false, true}) {
        for (const double scale : {3e9 / 7, -1e25 / 3}) {
          SCOPED_TRACE(testing::Message()
                       << isa->name << ", " << seq_q << " queries, scale " << scale);
          Step step(
              {.batch = 4, .seq_q = seq_q, .seq_k = 9, .dim = 70, .dim_v = 1, .scale = scale});
          if (has_bias) add_bias(step, {9});
          step.d_out.fill([](const Axes&) { return 1; });
          step.d_lse.fill([](const Axes&) { return 0; });
          step.forward(*isa);
          step.backward(*isa);
          // Each row adds its probabilities to d_v.
          const std::vector<double> d_v = step.d_v.values();
          EXPECT_EQ(std::reduce(d_v.begin(), d_v.end()), 4 * seq_q);
          EXPECT_TRUE(matches(step.d_q, std::vector<double>(4 * seq_q * 70), step.spec.dtype));
        }
      }
    }
  }
}

TEST(CpuBackward, IsRightUnderSinksAndABiasOfAnySize) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  constexpr std::array kLogits{-reference::kInfinity, kLowest, 0.0, 1e30};
  Step step({.batch = 4, .seq_q = 10, .seq_k = 20, .heads = 4, .kv_heads = 4, .dim = 4});
  const auto logit = [&](const Axes& index) { return kLogits.at(index[0]); };
  step.options.sinks = step.operand(DType::fp32, {4}, logit);
  step.options.bias = step.operand(DType::fp32, {4, 1, 10, 20}, logit);
  check(step);
}

/// Copies the rows from `first` on to those of a tensor whose axis `axis` is shorter.
void copy_rows(const Tensor& from, std::int64_t first, Tensor& to, int axis = 1) {
  to.fill([&](Axes index) {
    index[0] = 0;
    index[axis] += first;
    return reference::load(from.view(), index);
  });
}

TEST(CpuBackward, TreatsPackedSequencesAsCallsOfTheirOwnAndIgnoresOtherRows) {
  const std::vector<std::int64_t> q_offsets{2, 2, 5, 6, 110};
  const std::vector<std::int64_t> k_offsets{3, 7, 7, 27, 160};
  Spec spec{.seq_q = 113, .seq_k = 162, .heads = 2, .dim = 6, .causal = true};
  Step packed(spec);
  packed.packing = {integers(packed, q_offsets), integers(packed, k_offsets)};
  add_sinks(packed);
  packed.drop(0.25, 11);
  packed.forward(fastest());
  for (Tensor* tensor : {&packed.q, &packed.out, &packed.d_out}) {
    spoil_rows(*tensor, 0, 2);
    spoil_rows(*tensor, 110, 113);
  }
  for (Tensor* tensor : {&packed.k, &packed.v}) {
    spoil_rows(*tensor, 0, 3);
    spoil_rows(*tensor, 160, 162);
  }

  Gradients expected{.q = std::vector<double>(113 * 2 * 6),
                     .k = std::vector<double>(162 * 6),
                     .v = std::vector<double>(162 * 6),
                     .bias = {},
                     .sinks = {0, 0}};
  // The LSE of a row outside every sequence is its sink.
  for (const int head : {0, 1}) {
    for (const int row : {0, 1, 110, 111, 112}) {
      expected.sinks[head] += reference::load(packed.d_lse.view(), {0, head, row});
    }
  }
  for (std::int64_t s = 0; s < 4; ++s) {
    // Dropout depends on the batch index, so the sequence is the last of s + 1 copies.
    spec.batch = s + 1;
    spec.seq_q = q_offsets[s + 1] - q_offsets[s];
    spec.seq_k = k_offsets[s + 1] - k_offsets[s];
    Step alone(spec);
    alone.options = packed.options;
    copy_rows(packed.q, q_offsets[s], alone.q);
    copy_rows(packed.k, k_offsets[s], alone.k);
    copy_rows(packed.v, k_offsets[s], alone.v);
    copy_rows(packed.d_out, q_offsets[s], alone.d_out);
    copy_rows(packed.d_lse, q_offsets[s], alone.d_lse, 2);
    for (Tensor* tensor : {&alone.d_out, &alone.d_lse}) {
      tensor->fill([&](const Axes& index) {
        return index[0] == s ? reference::load(tensor->view(), index) : 0;
      });
    }
    const Gradients own = alone.expected_gradients(alone.expected());
    std::copy(own.q.end() - spec.seq_q * 12, own.q.end(), expected.q.begin() + q_offsets[s] * 12);
    std::copy(own.k.end() - spec.seq_k * 6, own.k.end(), expected.k.begin() + k_offsets[s] * 6);
    std::copy(own.v.end() - spec.seq_k * 6, own.v.end(), expected.v.begin() + k_offsets[s] * 6);
    reference::add_multiple(expected.sinks.data(), 1, own.sinks.data(), 2);
  }
  check_backward(packed, expected);
}

TEST(CpuBackward, WritesEveryRowAndNoOtherUnderWrongOffsets) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  const std::vector<std::vector<std::int64_t>> wrong{
      {-5, 90, 10, 30}, {kHuge, 3, -kHuge, 7}, {20, 10, 5, 0}};
  for (const auto& q_offsets : wrong) {
    for (const auto& k_offsets : wrong) {
      Step step({.seq_q = 40, .seq_k = 50, .dim = 4});
      step.packing = {integers(step, q_offsets), integers(step, k_offsets)};
      step.forward(fastest());
      step.backward(fastest());
      EXPECT_TRUE(is_finite(step.d_q) && is_finite(step.d_k) && is_finite(step.d_v));
    }
  }
}

TEST(CpuBackward, TakesWhatAForwardWithKvSplitsSaved) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Step step({.dtype = kDTypes[seed % kDTypes.size()],
               .seq_q = seed % 2 == 0 ? 1 : 9,
               .seq_k = 5000,
               .heads = 2,
               .dim = 12,
               .seed = seed});
    if (seed >= 6) add_random_features(step);
    check(step);
  }
}

}  // namespace
}  // namespace tileattn::cpu::test
