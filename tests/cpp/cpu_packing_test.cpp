// Packed sequences on the CPU. Their tensors are those of a call with a batch of one.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <type_traits>
#include <vector>

#include "cpu/schedule.hpp"
#include "cpu_call.hpp"

namespace tileattn::cpu::test {
namespace {

/// A dense problem on some of the call's rows.
Problem part(const Call& call, Span queries, Span keys) {
  Problem problem = call.problem();
  const auto skip = []<class Void>(Rows<Void>& rows, std::int64_t count) {
    using Float = std::conditional_t<std::is_const_v<Void>, const float, float>;
    rows.data = static_cast<Float*>(rows.data) + count * rows.row_stride;
  };
  skip(problem.q, queries.begin);
  skip(problem.out, queries.begin);
  skip(problem.lse, queries.begin);
  skip(problem.k, keys.begin);
  skip(problem.v, keys.begin);
  problem.seq_q = queries.end - queries.begin;
  problem.seq_k = keys.end - keys.begin;
  return problem;
}

TEST(CpuPacking, GivesEachSequenceTheBitsOfACallOfItsOwn) {
  const Spec spec{.seq_q = 500, .seq_k = 900, .heads = 2, .causal = true};
  const Offsets queries{3, 3, 4, 300, 340, 490};
  const Offsets keys{1, 9, 200, 850, 850, 890};
  for (const InstructionSet* isa : supported_instruction_sets()) {
    Call together(spec);
    Call apart(spec);
    together.options.window.left = apart.options.window.left = 150;
    together.options.batch_invariant = apart.options.batch_invariant = true;
    attention(packed(together, queries, keys), *isa, 3);

    for (std::size_t s = 1; s + 1 < queries.size(); ++s) {
      attention(part(apart, {queries[s], queries[s + 1]}, {keys[s], keys[s + 1]}), *isa, 1);
    }
    for (const Span unowned : {Span{0, 3}, Span{490, 500}}) {
      attention(part(apart, unowned, {0, 0}), *isa, 1);
    }
    EXPECT_TRUE(together.out.bytes() == apart.out.bytes()) << isa->name;
    EXPECT_TRUE(together.lse.bytes() == apart.lse.bytes()) << isa->name;
  }
}

TEST(CpuPacking, WritesEveryRowWhateverTheOffsets) {
  using Limits = std::numeric_limits<std::int64_t>;
  const Offsets choices{Limits::min(), -1, 0, 1, 90, 199, 200, 201, (1LL << 32) + 5, Limits::max()};
  std::mt19937 random(0);
  for (int trial = 0; trial < 40; ++trial) {
    Offsets queries(1 + trial % 8);
    Offsets keys(queries.size());
    for (std::int64_t& offset : queries) offset = choices[random() % choices.size()];
    for (std::int64_t& offset : keys) offset = choices[random() % choices.size()];

    const Call call({.seq_q = 200, .seq_k = 200, .causal = trial % 3 == 0});
    attention(packed(call, queries, keys), fastest(), 4);
    for (const double value : call.out.values()) ASSERT_TRUE(std::isfinite(value)) << trial;
  }
}

TEST(CpuPacking, HasTasksInProportionToTheTokens) {
  Offsets offsets{0, 30000};
  while (offsets.size() < 4002) offsets.push_back(offsets.back() + 1);
  Problem problem = packed(Call({}), offsets, offsets);
  problem.seq_q = problem.seq_k = offsets.back();

  Schedule schedule(problem, kLikeAvx512, 16);
  std::int64_t tasks = 0;
  std::int64_t rows = 0;
  KvSplit split{};
  for (Task task{}; schedule.next(task, split); ++tasks) rows += task.rows;
  EXPECT_EQ(rows, 34000);
  EXPECT_LE(tasks, 4000 + 30000 / 48);
}

}  // namespace
}  // namespace tileattn::cpu::test
