// Random expressions through the interpreter, the derivative and the intervals, against brute
// force.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "core/views.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/interval_evaluator.hpp"
#include "cpu/score_mod.hpp"
#include "random_expressions.hpp"
#include "reference_function.hpp"

namespace tileattn::cpu {
namespace {

using tileattn::test::RandomExpressions;

/// Of up to so many rows and keys.
ScoreBlock random_block(RandomExpressions& random, std::int64_t rows, std::int64_t keys) {
  const auto span = [&](std::int64_t most) {
    const std::int64_t begin = random.below(random.below(2) == 0 ? 4 : 200);
    return Span{begin, begin + 1 + random.below(most)};
  };
  return {.batch = random.below(3),
          .q_offset = random.below(40) - 20,
          .first_head = random.below(3),
          .heads = 1 + random.below(3),
          .rows = span(rows),
          .keys = span(keys)};
}

int size_of_block(const ScoreBlock& block) {
  return static_cast<int>((block.rows.end - block.rows.begin) *
                          (block.keys.end - block.keys.begin));
}

reference::Point point_in(const ScoreBlock& block, int number, float score) {
  const std::int64_t rows = block.rows.end - block.rows.begin;
  const std::int64_t row = block.rows.begin + number % rows;
  const std::int64_t query = row / block.heads;
  return {
      {block.batch, block.first_head + row % block.heads, query, block.keys.begin + number / rows},
      query + block.q_offset,
      score};
}

/// Any scores will do, so a few are repeated.
std::vector<float> random_scores(RandomExpressions& random, const ScoreBlock& block) {
  std::vector<float> scores(size_of_block(block));
  for (std::size_t i = 0; i < scores.size(); ++i)
    scores[i] = i < 37 ? random.real() : scores[i - 37];
  return scores;
}

template <class T>
std::vector<T> interpreted(Interpreter& interpreter, const Function& function,
                           const ScoreBlock& block, const std::vector<float>& scores) {
  std::vector<T> values;
  interpreter.run(block, scores.data(), [&](int first, int count) {
    EXPECT_EQ(first, std::ssize(values));
    const T* const run = interpreter.values<T>(function.body()->program->result);
    values.insert(values.end(), run, run + count);
  });
  return values;
}

Interpreter interpreter_of(const Function& function) {
  return {*function.body(), {&function.body()->program->result, 1}};
}

TEST(CpuInterpreter, GivesTheBitsOfBruteForce) {
  std::set<Op> ops;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    RandomExpressions random(seed, {.reads_score = true});
    const DType dtype = RandomExpressions::kDTypes[seed % 4];
    const Function function(random.draw(dtype, 1 + static_cast<int>(seed / 4 % 4)));
    for (const Instruction& instruction : function.body()->program->code)
      ops.insert(instruction.op);
    Interpreter interpreter = interpreter_of(function);
    // The second block must get nothing that was hoisted for the first.
    for (const bool is_large : {seed % 5 == 0, false}) {
      const ScoreBlock block =
          is_large ? random_block(random, 48, 128) : random_block(random, 4, 5);
      const std::vector<float> scores = random_scores(random, block);
      with_value_type(dtype, [&]<class T>(T /*tag*/) {
        const std::vector<T> values = interpreted<T>(interpreter, function, block, scores);
        ASSERT_EQ(values.size(), scores.size());
        for (int i = size_of_block(block) - 1; i >= 0; i -= is_large ? 97 : 1) {
          const auto [whole, real] = evaluate_in_fp32(function, point_in(block, i, scores[i]));
          const T expected = dtype == DType::fp32 ? static_cast<T>(real) : static_cast<T>(whole);
          if (std::isnan(real) && std::isnan(static_cast<float>(values[i]))) continue;
          ASSERT_EQ(values[i], expected) << "seed " << seed << ", score " << i;
        }
      });
    }
  }
  EXPECT_EQ(ops.size(), kOpCount);
}

TEST(CpuInterpreter, HasIntervalsThatHoldEveryValue) {
  int blocks = 0;
  int bounded = 0;
  for (unsigned seed = 0; seed < 6000; ++seed) {
    RandomExpressions random(seed, {.has_extremes = seed % 3 != 0});
    const DType dtype = RandomExpressions::kDTypes[seed % 4];
    const Function function(random.draw(dtype, 1 + static_cast<int>(seed / 4 % 4)));
    Interpreter interpreter = interpreter_of(function);
    IntervalEvaluator intervals(*function.body());
    for (const int side : {1, 3, 6, 20}) {
      const ScoreBlock block = random_block(random, side, side);
      with_value_type(dtype, [&]<class T>(T /*tag*/) {
        const auto [low, high] = intervals.bounds<T>(block);
        ++blocks;
        if (low == device::ops::kLowest<T> && high == device::ops::kHighest<T>) return;
        ++bounded;
        for (const T value : interpreted<T>(interpreter, function, block, {})) {
          ASSERT_TRUE(low <= value && value <= high)
              << "seed " << seed << ": " << value << " is not in [" << low << ", " << high << "]";
        }
      });
    }
  }
  EXPECT_GT(bounded, blocks * 3 / 4);
}

/// The derivatives of one score, as the backward pass takes them.
struct PassedBack {
  PassedBack(const Function& function, const ScoreBlock& block, float score) : value(score) {
    std::vector<std::optional<View>> views;
    for (const ConstView& array : function.arrays()) {
      std::int64_t count = 1;
      for (const std::int64_t size : array.shape) count *= size;
      views.emplace_back(
          View::contiguous(captured.emplace_back(count).data(), DType::fp32, array.shape));
      if (!is_floating_point(array.dtype)) views.back().reset();
    }
    BackwardProblem problem;
    problem.score_mod = function.body();
    problem.d_captured = views;
    ScoreMod score_mod(problem);
    score_mod.apply(block, &value);
    score_mod.pass_back(&slope);
    if (score_mod.sums_captured()) score_mod.flush_captured();
  }

  float value;
  float slope = 1;
  std::vector<std::vector<float>> captured;
};

TEST(CpuInterpreter, HasTheDerivativesOfFiniteDifferences) {
  int slopes = 0;
  int partials = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    RandomExpressions random(seed, {.reads_score = true, .has_extremes = false});
    const Function function(random.draw(DType::fp32, 1 + static_cast<int>(seed % 4)));
    const ScoreBlock block = random_block(random, 1, 1);
    const float score = static_cast<float>(random.below(2999) - 1000) / 997;
    const reference::Point point = point_in(block, 0, score);
    const reference::Derivatives expected = differentiate(function, point);
    PassedBack actual(function, block, score);
    // Rounding may take fp32 to the other side of a jump.
    if (!expected.is_smooth || std::abs(actual.value - evaluate(function, point).real) > 1e-4)
      continue;

    const auto expect_near = [](float got, double want) {
      EXPECT_NEAR(got, want, 1e-4 * (1 + std::abs(want)));
    };
    expect_near(actual.slope, expected.slope);
    slopes += expected.slope != 0 ? 1 : 0;
    for (const auto& [entry, partial] : expected.partials) {
      expect_near(std::exchange(actual.captured[entry.array][entry.number], 0), partial);
      partials += partial != 0 ? 1 : 0;
    }
    for (const std::vector<float>& unread : actual.captured)
      EXPECT_EQ(std::ranges::count(unread, 0), std::ssize(unread));
  }
  EXPECT_GT(slopes, 800);
  EXPECT_GT(partials, 600);
}

TEST(CpuInterpreter, HasPyTorchsSlopesAtKinksAndTies) {
  const Expression x = Expression::apply(Op::score);
  const auto slope_at_zero = [](const Expression& y) {
    return PassedBack(Function(y), {0, 0, 0, 1, {0, 1}, {0, 1}}, 0).slope;
  };
  EXPECT_EQ(slope_at_zero(abs(x)), 0);
  EXPECT_EQ(slope_at_zero(maximum(x, 0)), 0.5F);
  EXPECT_EQ(slope_at_zero(minimum(x, x)), 1);
  EXPECT_EQ(slope_at_zero(floor(x)), 0);
  EXPECT_EQ(slope_at_zero(pow(x, 0)), 0);
  EXPECT_EQ(slope_at_zero(pow(0, x + 2)), 0);
}

}  // namespace
}  // namespace tileattn::cpu
