// What only the AMX kernels do: pairs, groups of keys, rounded factors and tiny numbers.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <random>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "cpu/schedule.hpp"
#include "cpu_random_features.hpp"
#include "cpu_training_step.hpp"

namespace tileattn::cpu::test {
namespace {

class CpuAmx : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    for (const InstructionSet* set : tested_instruction_sets()) {
      if (set->name == GetParam()) isa_ = set;
    }
    if (isa_ == nullptr) GTEST_SKIP() << "this machine cannot run " << GetParam();
  }

  [[nodiscard]] const InstructionSet& isa() const { return *isa_; }

  void train(Step& step, int threads = 1) const {
    step.forward(isa(), threads);
    step.backward(isa(), threads);
  }

  void check(Step& step) const {
    train(step);
    const reference::Result expected = step.expected();
    step.expect_results(isa(), expected);
    step.expect_gradients(isa(), step.expected_gradients(expected));
  }

 private:
  const InstructionSet* isa_ = nullptr;
};

INSTANTIATE_TEST_SUITE_P(, CpuAmx, testing::Values("amx", "amx_model"),
                         [](const auto& test) { return std::string(test.param); });

Spec in_bf16(Spec spec) {
  spec.dtype = DType::bf16;
  return spec;
}

/// Replaces each element x with `change(x)`.
template <class Change>
void change_all(Tensor& tensor, Change change) {
  tensor.fill([&](const Axes& index) { return change(reference::load(tensor.view(), index)); });
}

/// ‖error‖ / ‖expected‖
double relative_error(const Tensor& tensor, const std::vector<double>& expected) {
  std::vector<double> errors = tensor.values();
  reference::add_multiple(errors.data(), -1, expected.data(), std::ssize(errors));
  return std::sqrt(reference::dot(errors.data(), errors.data(), std::ssize(errors)) /
                   reference::dot(expected.data(), expected.data(), std::ssize(errors)));
}

TEST_P(CpuAmx, LeavesOtherDTypesToTheFmaKernels) {
  EXPECT_TRUE(runs_on_amx(isa(), DType::bf16));
  EXPECT_FALSE(runs_on_amx(isa(), DType::fp16));
  EXPECT_FALSE(runs_on_amx(isa(), DType::fp32));
}

TEST_P(CpuAmx, MatchesTheReferenceAroundEveryEdgeOfATile) {
  constexpr std::array kSizes{1, 2, 15, 16, 17, 31, 32, 33, 48, 49, 64, 65, 127, 128, 129, 161};
  for (unsigned seed = 0; seed < 96; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const auto size = [&] { return kSizes.at(random() % kSizes.size()); };
    Step step(in_bf16({.seq_q = size(),
                       .seq_k = size(),
                       .heads = 2,
                       .kv_heads = 1 + seed % 2,
                       .dim = size(),
                       .dim_v = size(),
                       .causal = seed % 3 == 0,
                       .seed = seed}));
    if (seed >= 32) add_random_features(step);
    step.options.bias.reset();  // CpuBackward has those that can take a gradient
    check(step);
  }
}

TEST_P(CpuAmx, IsAsPreciseAsFp32IfEveryProbabilityIsAPowerOfTwo) {
  for (const int dim : {3, 40}) {
    Call call(
        in_bf16({.seq_q = 75, .seq_k = 333, .dim = dim, .dim_v = 49, .scale = std::numbers::ln2}));
    call.options.window = {.left = 201, .right = 6};
    for (Tensor* tensor : {&call.q, &call.k}) {
      change_all(*tensor, [](double x) { return std::round(x / 2); });
    }
    call.run(isa());
    EXPECT_TRUE(matches(call.out, call.expected().out));
  }
}

TEST_P(CpuAmx, ReturnsAValueThatAllKeysShare) {
  Step step(in_bf16({.seq_q = 200, .seq_k = 3, .dim_v = 1}));
  step.v.fill([](const Axes&) { return 255; });  // where a step is smallest beside the number
  step.d_lse.fill([](const Axes&) { return 0; });
  train(step);
  EXPECT_EQ(step.out.values(), std::vector<double>(200, 255));
  for (const double d_q : step.d_q.values()) ASSERT_EQ(d_q, 0);
}

TEST_P(CpuAmx, DoesNotRoundTheGainOfDropout) {
  Call call(in_bf16({.seq_q = 64, .seq_k = 1}));
  call.drop(0.3, 5);
  call.run(isa());
  EXPECT_TRUE(matches(call.out, call.expected().out));
}

TEST_P(CpuAmx, GivesTheSameBitsOnAnyNumberOfThreads) {
  // A window makes each task begin at another key, and a tiny value sends some tiles through FMA.
  Step step(in_bf16({.seq_q = 333, .seq_k = 700, .heads = 3, .dim = 40, .causal = true}));
  step.options.window.left = 301;
  reference::store(step.v.view(), {0, 300, 0, 7}, 0x1p-130);
  ASSERT_GE(Schedule(step.problem(), isa(), 16).threads(), 7);
  const auto bits_on = [&](int threads) {
    train(step, threads);
    return std::array{step.out.bytes(), step.lse.bytes(), step.saved,
                      step.d_q.bytes(), step.d_k.bytes(), step.d_v.bytes()};
  };
  check(step);
  const auto alone = bits_on(1);
  for (const int threads : {2, 3, 16}) EXPECT_TRUE(bits_on(threads) == alone) << threads;
}

TEST_P(CpuAmx, GivesARowTheSameBitsInAChunkOfAnySize) {
  constexpr int kRows = 90;
  constexpr int kOffset = 210;
  Call call(in_bf16({.seq_q = kRows, .seq_k = kOffset + kRows, .causal = true}));
  call.options.window.left = 171;
  call.options.batch_invariant = true;
  call.run(isa());
  const auto whole = std::tuple(call.out.bytes(), call.lse.bytes());

  for (const int chunk : {1, 9, 45}) {
    call.out.spoil();
    call.lse.spoil();
    for (int first = 0; first < kRows; first += chunk) {
      Problem part = call.problem();
      part.seq_q = chunk;
      part.q_offset = kOffset + first;
      part.q.data = static_cast<const std::uint16_t*>(part.q.data) + first * part.q.row_stride;
      part.out.data = static_cast<std::uint16_t*>(part.out.data) + first * part.out.row_stride;
      part.lse.data += first;
      attention(part, isa(), 1);
    }
    EXPECT_TRUE(std::tuple(call.out.bytes(), call.lse.bytes()) == whole) << chunk;
  }
}

TEST_P(CpuAmx, IgnoresGarbageThatSharesAGroupWithVisibleKeys) {
  Step step(in_bf16({.seq_q = 40, .seq_k = 300}));
  step.options.q_offset = 200;
  step.options.window = {.left = 51, .right = 3};
  step.options.mask =
      step.operand(DType::boolean, {1, 1, 40, 300}, [](const Axes& at) { return at[3] != 190; });
  const auto bits = [&] {
    train(step);
    return std::array{step.out.bytes(), step.d_q.bytes(), step.d_k.bytes(), step.d_v.bytes()};
  };
  const auto clean = bits();
  for (const double garbage : {reference::kNaN, 0x1p-130}) {
    for (Tensor* tensor : {&step.k, &step.v}) {
      tensor->fill([&](const Axes& at) {
        const bool is_seen = at[1] >= 149 && at[1] < 243 && at[1] != 190;
        return is_seen ? reference::load(tensor->view(), at) : garbage;
      });
    }
    EXPECT_TRUE(bits() == clean) << garbage;
  }
}

TEST_P(CpuAmx, KeepsTinyAndSubnormalNumbers) {
  struct Exponents {
    int q, k, v, d_out;
  };
  // The first two make the output and the gradients nearly subnormal, and the next have a subnormal
  // factor. In the last only the products are tiny.
  for (const auto [q, k, v, d_out] : {Exponents{0, 0, -123, 0},
                                      {0, 0, 0, -123},
                                      {-126, 0, 0, 20},
                                      {0, -126, 0, 20},
                                      {0, 0, -61, -61}}) {
    SCOPED_TRACE(testing::Message() << q << ", " << k << ", " << v << ", " << d_out);
    Step step(in_bf16({.seq_q = 50, .seq_k = 40}));
    const auto shift = [](Tensor& tensor, int exponent) {
      change_all(tensor, [exponent](double x) { return std::ldexp(x, exponent); });
    };
    shift(step.q, q);
    shift(step.k, k);
    shift(step.v, v);
    shift(step.d_out, d_out);
    step.d_lse.fill([](const Axes&) { return 0; });
    train(step);
    const reference::Result expected = step.expected();
    const reference::Gradients gradients = step.expected_gradients(expected);
    EXPECT_LT(relative_error(step.out, expected.out), 1e-2);
    EXPECT_LT(relative_error(step.d_q, gradients.q), 2e-2);
    EXPECT_LT(relative_error(step.d_k, gradients.k), 2e-2);
    EXPECT_LT(relative_error(step.d_v, gradients.v), 2e-2);
  }
}

TEST_P(CpuAmx, CarriesANaNOfAnyBitsThroughTheRoundingOfDS) {
  Step step(in_bf16({.seq_q = 20, .seq_k = 20}));
  step.d_lse.spoil();  // which sets every bit
  train(step);
  EXPECT_TRUE(std::ranges::all_of(step.d_q.values(), [](double x) { return std::isnan(x); }));
  EXPECT_TRUE(std::ranges::all_of(step.d_k.values(), [](double x) { return std::isnan(x); }));
}

}  // namespace
}  // namespace tileattn::cpu::test
