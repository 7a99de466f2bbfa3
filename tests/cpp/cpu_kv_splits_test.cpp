// Calls with too few tasks for the threads, whose keys the CPU back end cuts into KV splits.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "cpu/schedule.hpp"
#include "cpu_call.hpp"
#include "cpu_random_features.hpp"
#include "cpu_training_step.hpp"

namespace tileattn::cpu::test {
namespace {

using reference::kInfinity;
using reference::kNaN;

// Four splits.
constexpr int kKeys = 4200;

// One length for the kernel of few queries, and one for the kernel of many.
constexpr std::array kQueryCounts{2, 19};

struct Splits {
  std::int64_t most = 0;    ///< of any one task
  std::int64_t states = 0;  ///< in floats
};

Splits splits_of(const Problem& problem, const InstructionSet& isa) {
  Schedule schedule(problem, kernels_for(isa, problem.dtype), 4);
  Splits splits;
  KvSplit split{};
  for (Task task{}; schedule.next(task, split);) {
    splits.most = std::max(splits.most, split.count);
    splits.states += task.rows * split.row_stride;
  }
  return splits;
}

/// For a schedule only, because it has no tensors.
Problem sized(std::int64_t batch, std::int64_t seq_q, std::int64_t seq_k) {
  Problem problem = Call({.dim = 128}).problem();
  problem.batch = batch;
  problem.seq_q = seq_q;
  problem.seq_k = seq_k;
  return problem;
}

TEST(CpuSchedule, GivesOneLongDecodeToEveryThread) {
  Problem problem = sized(1, 1, 1 << 17);
  EXPECT_EQ(Schedule(problem, kLikeAvx512, 64).threads(), 64);
  problem.batch_invariant = true;
  EXPECT_EQ(Schedule(problem, kLikeAvx512, 64).threads(), 1);
}

TEST(CpuSchedule, SplitsNoKeysIfTheyAreFewOrTheTasksAreMany) {
  EXPECT_EQ(splits_of(sized(1, 1, 2000), kLikeAvx512).most, 1);
  EXPECT_EQ(splits_of(sized(100, 1, 1 << 17), kLikeAvx512).most, 1);
  EXPECT_EQ(splits_of(sized(1, 8192, 1 << 17), kLikeAvx512).most, 1);
  Problem windowed = sized(1, 1, 1 << 17);
  windowed.lookback = 1000;
  EXPECT_EQ(splits_of(windowed, kLikeAvx512).most, 1);
}

TEST(CpuSchedule, SplitsTheOneLongRequestOfALargeBatch) {
  std::vector<std::int64_t> lengths(500, 100);
  lengths[77] = 1 << 17;
  Problem problem = sized(500, 1, 1 << 17);
  problem.cache.lengths = {.data = lengths.data(), .dtype = DType::int64, .batch_stride = 1};
  EXPECT_GE(splits_of(problem, kLikeAvx512).most, 64);
}

TEST(CpuSchedule, KeepsTheStatesOfAtMost128Panels) {
  for (const int batch : {1, 3, 60}) {
    for (const int seq_q : {1, 48, 49, 1000}) {
      EXPECT_LE(splits_of(sized(batch, seq_q, 1 << 30), kLikeAvx512).states, 128 * 48 * (2 + 128));
    }
  }
}

class CpuKvSplits : public testing::TestWithParam<const InstructionSet*> {
 protected:
  static const InstructionSet& isa() { return *GetParam(); }

  static bool is_split(const Problem& problem) { return splits_of(problem, isa()).most > 1; }

  static void check(const Call& call) { check(call, call.problem(), call.expected()); }

  static void check(const Call& call, const Problem& problem, const reference::Result& expected) {
    EXPECT_TRUE(is_split(problem));
    attention(problem, isa(), 3);
    call.expect_results(isa(), expected);
  }
};

INSTANTIATE_TEST_SUITE_P(, CpuKvSplits, testing::ValuesIn(tested_instruction_sets()),
                         [](const auto& test) { return std::string(test.param->name); });

Spec random_spec(unsigned seed) {
  constexpr std::array kDTypes{DType::fp32, DType::fp16, DType::bf16};
  std::mt19937 random(seed);
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
  const auto coin = [&] { return up_to(2) == 1; };
  const std::int64_t kv_heads = up_to(2);
  return {.dtype = kDTypes[seed % kDTypes.size()],
          .batch = up_to(2),
          .seq_q = seed % 4 != 0 ? up_to(3) : up_to(30),
          .seq_k = 3000 + up_to(5000),
          .heads = kv_heads * up_to(3),
          .kv_heads = kv_heads,
          .dim = up_to(12),
          .dim_v = up_to(20),
          .causal = coin(),
          .layout = {.gap = up_to(3) - 1, .reversed = coin()},
          .seed = seed};
}

TEST(CpuKvSplitsAtRandom, MatchTheReferenceAndGiveTheSameBitsOnAnyNumberOfThreads) {
  constexpr int kSeeds = 48;
  int split_calls = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Step step(random_spec(seed));
    if (seed % 5 != 0) add_random_features(step);
    split_calls += splits_of(step.problem(), kLikeAvx512).most > 1 ? 1 : 0;
    const reference::Result expected = step.expected();
    for (const InstructionSet* isa : tested_instruction_sets()) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << isa->name);
      const auto bits = [&](int threads) {
        step.out.spoil();
        step.lse.spoil();
        step.saved.clear();
        step.forward(*isa, threads);
        return std::tuple(step.out.bytes(), step.lse.bytes(), step.saved);
      };
      const auto alone = bits(1);
      step.expect_results(*isa, expected);
      for (const int threads : {2, 16}) EXPECT_TRUE(bits(threads) == alone) << threads;
    }
  }
  EXPECT_GT(split_calls, kSeeds / 2);  // a window or a range may leave too few keys
}

TEST_P(CpuKvSplits, GiveTheSameBitsHoweverTheRowsAreDivided) {
  Call call({.seq_q = 130, .seq_k = kKeys, .heads = 2, .dim = 16, .causal = true});
  call.options.window.left = 3001;
  check(call);
  const auto bits = call.out.bytes();
  for (const int threads : {1, 2, 7, 16}) {
    call.out.spoil();
    call.run(isa(), threads);
    EXPECT_TRUE(call.out.bytes() == bits) << threads;
  }
}

TEST_P(CpuKvSplits, TakeRowsThatSeeNoKeyInSomeSplitsOrInAll) {
  for (const int seq_q : kQueryCounts) {
    for (const bool has_sinks : {false, true}) {
      // Head 0 sees nothing, and each of the others sees a few keys of one split.
      Call call({.seq_q = seq_q, .seq_k = kKeys, .heads = 5, .kv_heads = 5, .dim = 4});
      const auto is_seen = [](std::int64_t head, std::int64_t key) {
        return key / 10 == head * 100 - 50;
      };
      call.options.mask = call.operand(DType::boolean, {1, 5, seq_q, kKeys},
                                       [&](const Axes& at) { return is_seen(at[1], at[3]); });
      if (has_sinks) {
        call.options.sinks = call.operand(DType::fp32, {5}, [](const Axes&) { return 2; });
      }
      const reference::Result expected = call.expected();
      for (Tensor* tensor : {&call.k, &call.v}) {
        tensor->fill([&](const Axes& at) {
          return is_seen(at[2], at[1]) ? reference::load(tensor->view(), at) : kNaN;
        });
      }
      check(call, call.problem(), expected);
    }
  }
}

TEST_P(CpuKvSplits, ReadNoKeyOutsideTheWindow) {
  for (const int seq_q : kQueryCounts) {
    Call call({.seq_q = seq_q, .seq_k = kKeys, .dim = 4});
    call.options.q_offset = 4000;
    call.options.window = {.left = 3700, .right = 9};
    const reference::Result expected = call.expected();
    call.v.fill([&](const Axes& at) {
      return at[1] >= 300 && at[1] < 4009 + seq_q ? reference::load(call.v.view(), at) : kNaN;
    });
    check(call, call.problem(), expected);
  }
}

TEST_P(CpuKvSplits, KeepANaNKeyFromRowsThatCannotSeeIt) {
  for (const int seq_q : kQueryCounts) {
    Call call({.seq_q = seq_q, .seq_k = kKeys, .dim = 4, .causal = true});
    reference::store(call.k.view(), {0, kKeys - 1, 0, 1}, kNaN);
    check(call);
  }
}

TEST_P(CpuKvSplits, TakeHugeScoresThatTieAcrossSplits) {
  for (const int seq_q : kQueryCounts) {
    for (const double query : {90000.0, -90000.0}) {
      Call call({.dtype = DType::bf16, .seq_q = seq_q, .seq_k = kKeys, .dim = 4});
      call.q.fill([&](const Axes&) { return query; });
      call.k.fill([](const Axes& at) {
        return at[1] == 200 || at[1] == 201 || at[1] == 4000 ? 80000 : 90000;
      });
      check(call);
    }
  }
}

TEST_P(CpuKvSplits, TakeSinksAndABiasOfAnySize) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  constexpr std::array kLogits{-kInfinity, kLowest, 0.0, 1e30};
  for (const int seq_q : {1, 9}) {
    Call call({.batch = 4, .seq_q = seq_q, .seq_k = 2100, .heads = 4, .kv_heads = 4, .dim = 2});
    const auto logit = [&](const Axes& index) { return kLogits.at(index[0]); };
    call.options.sinks = call.operand(DType::fp32, {4}, logit);
    View bias = call.operand(DType::fp32, {4, 1, 1, 1}, logit);
    bias.strides = {bias.strides[0], 0, 0, 0};
    call.options.bias = bias;
    check(call);
  }
}

TEST_P(CpuKvSplits, ServePackedSequences) {
  const Offsets queries{0, 1, 3, 22, 23};
  const Offsets keys{7, 3000, 3040, 6000, 9000};
  Call call({.seq_q = 23, .seq_k = 9000, .heads = 2, .kv_heads = 2, .dim = 4});
  call.options.mask = call.operand(DType::boolean, {1, 1, 23, 9000}, [&](const Axes& at) {
    const auto sequence = std::ranges::upper_bound(queries, at[2]) - queries.begin() - 1;
    return at[3] >= keys[sequence] && at[3] < keys[sequence + 1];
  });
  const reference::Result expected = call.expected();
  call.options.mask.reset();
  check(call, packed(call, queries, keys), expected);
}

TEST_P(CpuKvSplits, ServePagesThatStraddleThem) {
  constexpr int kPageSize = 7;
  constexpr int kPages = kKeys / kPageSize;
  const std::int64_t length = kKeys;
  std::vector<std::int32_t> table(kPages);
  for (int i = 0; i < kPages; ++i) table[i] = kPages - 1 - i;

  for (const int seq_q : kQueryCounts) {
    const Spec spec{.seq_q = seq_q, .seq_k = kKeys, .dim = 4, .causal = true};
    const Call dense(spec);
    Call call(spec);
    const auto paged = [&](const Tensor& tensor) {
      return [&](Axes at) {
        at[1] = table[at[1] / kPageSize] * kPageSize + at[1] % kPageSize;
        return reference::load(tensor.view(), at);
      };
    };
    call.k.fill(paged(dense.k));
    call.v.fill(paged(dense.v));
    Problem problem = call.problem();
    problem.k.batch_stride = problem.v.batch_stride = kPageSize * problem.k.row_stride;
    problem.cache = {.lengths = {.data = &length, .dtype = DType::int64},
                     .table = {.data = table.data(), .dtype = DType::int32, .key_stride = 1},
                     .pages = kPages,
                     .page_size = kPageSize};
    check(call, problem, dense.expected());
    dense.run(isa());
    EXPECT_TRUE(call.out.bytes() == dense.out.bytes());
  }
}

TEST_P(CpuKvSplits, LeaveABatchInvariantSequenceItsBitsInAnyBatch) {
  for (const int seq_q : kQueryCounts) {
    Call call({.batch = 70, .seq_q = seq_q, .seq_k = 2100, .dim = 2});
    call.options.batch_invariant = true;
    call.run(isa(), 3);
    const auto bits = std::tuple(call.out.bytes(), call.lse.bytes());

    Problem first_alone = call.problem();
    first_alone.batch = 1;
    attention(first_alone, isa(), 3);
    EXPECT_TRUE(std::tuple(call.out.bytes(), call.lse.bytes()) == bits);
  }
}

}  // namespace
}  // namespace tileattn::cpu::test
