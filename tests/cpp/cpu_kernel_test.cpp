// Each instruction set that this machine runs, against the float64 reference.

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "cpu_call.hpp"
#include "cpu_random_features.hpp"

namespace tileattn::cpu::test {
namespace {

using reference::Format;

constexpr std::array kDTypes{DType::fp32, DType::fp16, DType::bf16};
constexpr std::array kHalfDTypes{DType::fp16, DType::bf16};

// One length for the kernel of few queries, and one for the kernel of many.
constexpr std::array kQueryCounts{2, 70};

/// Address space that faults when it is touched, except where it has been opened.
class Minefield {
 public:
  static constexpr std::size_t kPage = 1 << 16;  // a multiple of every page size

  explicit Minefield(std::size_t bytes)
      : bytes_(bytes), base_(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {}
  ~Minefield() { munmap(base_, bytes_); }
  Minefield(const Minefield&) = delete;
  Minefield& operator=(const Minefield&) = delete;

  /// Moves the keys or values of a lone sequence here, one row a page, and opens only some rows.
  void adopt_rows(Tensor& tensor, std::size_t begin, std::size_t end) {
    ASSERT_NE(base_, MAP_FAILED);
    View& view = tensor.view();
    const std::size_t row_bytes = tensor.bytes().size() / view.shape[1];
    auto* const rows = static_cast<std::byte*>(base_);
    ASSERT_EQ(mprotect(rows + begin * kPage, (end - begin) * kPage, PROT_READ | PROT_WRITE), 0);
    for (std::size_t row = begin; row < end; ++row) {
      std::memcpy(rows + row * kPage, &tensor.bytes()[row * row_bytes], row_bytes);
    }
    view.data = rows;
    view.strides[1] = kPage / reference::bytes_of(view.dtype);
  }

  /// Moves a contiguous tensor here, so that each sequence ends where a faulting page starts.
  void adopt(Tensor& tensor, std::size_t sequence_pitch) {
    ASSERT_NE(base_, MAP_FAILED);
    View& view = tensor.view();
    const std::size_t sequence_bytes = tensor.bytes().size() / view.shape[0];
    auto* const first_page = static_cast<std::byte*>(base_) + next_page_++ * 2 * kPage;
    for (int sequence = 0; sequence < view.shape[0]; ++sequence) {
      std::byte* const page = first_page + sequence * sequence_pitch;
      ASSERT_EQ(mprotect(page, kPage, PROT_READ | PROT_WRITE), 0);
      std::memcpy(page + kPage - sequence_bytes, &tensor.bytes()[sequence * sequence_bytes],
                  sequence_bytes);
    }
    view.data = first_page + kPage - sequence_bytes;
    view.strides[0] = static_cast<std::int64_t>(sequence_pitch) / Format::of(view.dtype).bytes();
  }

 private:
  std::size_t bytes_;
  void* base_;
  std::size_t next_page_ = 0;
};

class CpuKernel : public testing::TestWithParam<const InstructionSet*> {
 protected:
  static void run(const Call& call) { call.run(*GetParam()); }

  static void check(const Call& call) { check(call, call.expected()); }

  static void check(const Call& call, const reference::Result& expected) {
    run(call);
    call.expect_results(*GetParam(), expected);
  }
};

INSTANTIATE_TEST_SUITE_P(, CpuKernel, testing::ValuesIn(tested_instruction_sets()),
                         [](const auto& test) { return std::string(test.param->name); });

Spec random_spec(unsigned seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
  const auto coin = [&] { return up_to(2) == 1; };
  const std::int64_t kv_heads = up_to(2);
  return {.dtype = kDTypes[seed % kDTypes.size()],
          .batch = up_to(2),
          .seq_q = coin() ? up_to(6) : up_to(200),
          .seq_k = coin() ? up_to(20) : up_to(400),
          .heads = kv_heads * up_to(3),
          .kv_heads = kv_heads,
          .dim = coin() ? up_to(18) : up_to(140),
          .dim_v = coin() ? up_to(18) : up_to(140),
          .causal = coin(),
          .layout = {.gap = up_to(3) - 1, .reversed = coin()},
          .seed = seed};
}

TEST_P(CpuKernel, MatchesTheReferenceOnRandomProblems) {
  for (unsigned seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    check(Call(random_spec(seed)));
  }
}

TEST_P(CpuKernel, MatchesTheReferenceWithRandomFeatures) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Call call(random_spec(seed));
    add_random_features(call);
    check(call);
  }
}

TEST_P(CpuKernel, DropsEverythingAtAProbabilityOfOneAndKeepsTheLse) {
  for (const int seq_q : kQueryCounts) {
    Call call({.seq_q = seq_q, .seq_k = 150});
    reference::Result expected = call.expected();
    std::ranges::fill(expected.out, 0);
    call.drop(1, 7);
    check(call, expected);
  }
}

TEST_P(CpuKernel, CapsEveryScoreToFp32Precision) {
  // With one key the log-sum-exp is the score.
  Call call({.seq_q = 4096, .dim = 1, .scale = 1});
  call.options.softcap = 1;
  call.k.fill([](const Axes&) { return 1; });
  call.q.fill([](const Axes& index) {
    return std::exp2(static_cast<double>(index[1]) / 128 - 24) * (index[1] % 2 == 0 ? 1 : -1);
  });
  run(call);
  const std::vector<double> actual = call.lse.values();
  const std::vector<double> expected = call.expected().lse;
  for (std::size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i] / expected[i], 1, 0x1p-21);
}

TEST_P(CpuKernel, TakesSinksAndABiasOfAnySize) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  constexpr std::array kLogits{-reference::kInfinity, kLowest, 0.0, 1e30};
  for (const int seq_q : kQueryCounts) {
    Call call({.batch = 4, .seq_q = seq_q, .seq_k = 150, .heads = 4, .kv_heads = 4});
    const auto logit = [&](const Axes& index) { return kLogits.at(index[0]); };
    call.options.sinks = call.operand(DType::fp32, {4}, logit);
    call.options.bias = call.operand(DType::fp32, {4, 4, seq_q, 150}, logit);
    check(call);
  }
}

TEST_P(CpuKernel, TouchesNoKeyOutsideTheWindowsOrTheRange) {
  for (const int seq_q : kQueryCounts) {
    for (const bool by_range : {false, true}) {
      Call call({.seq_q = seq_q, .seq_k = 600});
      const int begin = 141;
      const int end = 309 + seq_q;
      if (by_range) {
        call.options.key_range = call.operand(
            DType::int32, {1, 2}, [&](const Axes& index) { return index[1] == 0 ? begin : end; });
      } else {
        call.options.q_offset = 300;
        call.options.window = {.left = 300 - begin, .right = 9};
      }
      const reference::Result expected = call.expected();
      Minefield keys(600 * Minefield::kPage);
      Minefield values(600 * Minefield::kPage);
      ASSERT_NO_FATAL_FAILURE(keys.adopt_rows(call.k, begin, end));
      ASSERT_NO_FATAL_FAILURE(values.adopt_rows(call.v, begin, end));
      check(call, expected);
    }
  }
}

TEST_P(CpuKernel, MatchesTheReferenceOnLongAndWideProblems) {
  check(Call({.seq_q = 1100, .seq_k = 1100, .dim = 16, .causal = true}));
  check(Call({.seq_q = 1, .seq_k = 20000, .dim = 16}));
  check(Call({.seq_q = 20, .seq_k = 130, .dim = 576, .dim_v = 512}));
}

TEST_P(CpuKernel, GivesZeroAndMinusInfinityToRowsThatSeeNothing) {
  for (const int seq_q : kQueryCounts) {
    check(Call({.seq_q = seq_q, .seq_k = 0}));
    check(Call({.seq_q = seq_q, .seq_k = 1, .causal = true}));
  }
}

TEST_P(CpuKernel, TakesAnyScaleWithAMask) {
  for (const int seq_q : kQueryCounts) {
    for (const double scale : {0.0, -0.2, 1e-35, -1e-300, 1e30, -1e30}) {
      SCOPED_TRACE(testing::Message() << seq_q << " queries, scale " << scale);
      check(Call({.seq_q = seq_q, .seq_k = 150, .causal = true, .scale = scale}));
    }
  }
}

TEST_P(CpuKernel, SurvivesHugeScoresOfEitherSign) {
  for (const int seq_q : kQueryCounts) {
    for (const double query : {90000.0, -90000.0}) {
      Call call({.dtype = DType::bf16, .seq_q = seq_q, .seq_k = 300, .causal = true});
      call.q.fill([&](const Axes&) { return query; });
      call.k.fill([](const Axes& index) { return index[1] == 200 ? 80000 : 90000; });
      check(call);
    }
  }
}

TEST_P(CpuKernel, ExponentiatesEveryScoreToFp32Precision) {
  // With the scores 0 and x, and the values 0 and 1, the output is exp(x) / (1 + exp(x)).
  Call call({.seq_q = 4096, .seq_k = 2, .dim = 1, .scale = std::log(2.0)});
  call.q.fill([](const Axes& index) { return static_cast<double>(index[1]) / -64; });
  call.k.fill([](const Axes& index) { return index[1]; });
  call.v.fill([](const Axes& index) { return index[1]; });
  run(call);
  const std::vector<double> actual = call.out.values();
  const std::vector<double> expected = call.expected().out;
  for (std::size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i] / expected[i], 1, 0x1p-22);
}

TEST_P(CpuKernel, KeepsANaNQueryInItsRow) {
  for (const DType dtype : kDTypes) {
    for (const int seq_q : kQueryCounts) {
      Call call({.dtype = dtype, .seq_q = seq_q, .seq_k = 150, .causal = true});
      reference::store(call.q.view(), {0, 1, 0, 5}, reference::kNaN);
      check(call);
    }
  }
}

TEST_P(CpuKernel, KeepsANaNKeyFromRowsThatCannotSeeIt) {
  for (const int seq_q : kQueryCounts) {
    Call call({.seq_q = seq_q, .seq_k = 150, .causal = true});
    reference::store(call.k.view(), {0, 149, 0, 5}, reference::kNaN);
    check(call);
  }
}

TEST_P(CpuKernel, ReadsBroadcastInputs) {
  for (int axis = 0; axis < 3; ++axis) {
    Call call({.batch = 2, .seq_q = 30, .seq_k = 40, .heads = 2, .kv_heads = 2});
    for (Tensor* input : {&call.q, &call.k, &call.v}) input->view().strides[axis] = 0;
    check(call);
  }
}

TEST_P(CpuKernel, LeavesTheGapsBetweenOutputRowsAlone) {
  for (const int seq_q : kQueryCounts) {
    const Spec spec{.dtype = DType::fp16, .seq_q = seq_q, .dim = 19, .layout = {.gap = 16}};
    const Call call(spec);
    run(call);
    Call untouched(spec);
    untouched.out.fill([&](const Axes& index) { return reference::load(call.out.view(), index); });
    EXPECT_EQ(call.out.bytes(), untouched.out.bytes());
  }
}

TEST_P(CpuKernel, StaysInsideSequencesThatAreBillionsOfElementsApart) {
  constexpr std::size_t kSequencePitch = std::size_t{9} << 30;
  for (const DType dtype : kDTypes) {
    for (const int seq_q : kQueryCounts) {
      Call call({.dtype = dtype, .batch = 2, .seq_q = seq_q, .seq_k = 131, .dim = 21, .dim_v = 5});
      Minefield field(kSequencePitch + 10 * Minefield::kPage);
      for (Tensor* tensor : {&call.q, &call.k, &call.v, &call.out, &call.lse}) {
        ASSERT_NO_FATAL_FAILURE(field.adopt(*tensor, kSequencePitch));
      }
      check(call);
    }
  }
}

TEST_P(CpuKernel, IgnoresAndKeepsTheCallersFloatingPointMode) {
  const Spec spec{.seq_q = 70, .seq_k = 150};
  const Call nearest(spec);
  const Call upward(spec);
  run(nearest);

  std::fesetround(FE_UPWARD);
  run(upward);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);

  EXPECT_EQ(upward.out.bytes(), nearest.out.bytes());
}

// With a scale of 0 the output is the mean of the values, which exposes the conversions.

TEST_P(CpuKernel, CarriesEveryHalfPrecisionNumberThroughUnchanged) {
  for (const DType dtype : kHalfDTypes) {
    Call call({.dtype = dtype, .dim = 1, .dim_v = 1 << 16, .scale = 0});
    call.v.fill([&](const Axes& index) { return Format::of(dtype).decode(index[3]); });
    run(call);
    const std::vector<double> given = call.v.values();
    const std::vector<double> got = call.out.values();
    for (std::size_t i = 0; i < given.size(); ++i) {
      ASSERT_TRUE(std::isnan(given[i]) ? std::isnan(got[i]) : got[i] == given[i]) << "bits " << i;
    }
  }
}

TEST_P(CpuKernel, RoundsToNearestEvenBetweenEveryPairOfNeighbours) {
  for (const DType dtype : kHalfDTypes) {
    const Format format = Format::of(dtype);
    // Four of the very largest bf16 numbers would overflow their fp32 sum.
    const std::int64_t pairs = std::min(format.infinity() - 1, format.encode(0x1p125));
    // Sequence b has b + 1 keys of the outer neighbour in 4: a quarter, a half, three quarters.
    Call call({.dtype = dtype,
               .batch = 3,
               .seq_k = 4,
               .heads = 2,
               .kv_heads = 2,
               .dim = 1,
               .dim_v = pairs,
               .scale = 0});
    call.v.fill([&](const Axes& index) {
      const double magnitude = format.decode(index[3] + (index[1] <= index[0] ? 1 : 0));
      return index[2] == 0 ? magnitude : -magnitude;
    });
    run(call);
    const std::vector<double> exact = call.expected().out;
    const std::vector<double> got = call.out.values();
    for (std::size_t i = 0; i < exact.size(); ++i) {
      ASSERT_EQ(got[i], format.decode(format.encode(exact[i]))) << "from " << exact[i];
    }
  }
}

}  // namespace
}  // namespace tileattn::cpu::test
