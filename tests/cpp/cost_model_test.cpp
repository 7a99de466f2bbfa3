#include <gtest/gtest.h>

#include "core/validate/attention.hpp"
#include "cuda/tools/inspection.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "device/shared/sequence.hpp"

namespace tileattn::cuda {
namespace {

Cost ampere_cost(const Problem& problem, const AmpereConfig& config) {
  return cost_of(shape_of(problem), config, known_gpu("A100"));
}

TEST(Shapes, HaveKeysLikeTheirQueriesByDefault) {
  const Problem problem = problem_of({.seq_q = 100, .heads = 6, .dim = 64});
  EXPECT_EQ(problem.seq_k, 100);
  EXPECT_EQ(problem.kv_heads, 6);
}

TEST(CostModel, CountsOneTile) {
  const Problem problem = problem_of({DType::fp16, 1, 64, 64, 1, 1, 128});
  const Cost cost = ampere_cost(problem, {});
  EXPECT_EQ(cost.threads, 128);
  EXPECT_EQ(cost.shared_bytes, 48 << 10);
  EXPECT_EQ(cost.ctas, 1);
  EXPECT_EQ(cost.gemm_flops, useful_flops(problem));
  EXPECT_EQ(cost.softmax_flops, 64 * (4 * 64 + 128 + 4));
  EXPECT_EQ(cost.bytes_moved, 4 * 64 * 128 * 2);
}

TEST(CostModel, TallerTilesReadKeysLessOften) {
  const Problem problem = problem_of({DType::fp16, 16, 4096, 4096, 16, 16, 128});
  EXPECT_NEAR(ampere_cost(problem, {.B_r = 64}).arithmetic_intensity(), 64, 1);
  EXPECT_NEAR(ampere_cost(problem, {.B_r = 128}).arithmetic_intensity(), 126, 1);
}

TEST(CostModel, ASplitOutputDoublesTheWorkOnScores) {
  const Problem problem = problem_of({DType::fp16, 1, 64, 32, 1, 1, 512});
  const Cost cost = ampere_cost(problem, {.d_head = 512, .B_c = 32});
  EXPECT_EQ(cost.shared_bytes, 112 << 10);
  EXPECT_EQ(cost.ctas, 2);
  EXPECT_EQ(cost.gemm_flops, 1.5 * useful_flops(problem));
  EXPECT_EQ(cost.softmax_flops, 2 * 64 * (4 * 32 + 256 + 4));
  EXPECT_EQ(cost.bytes_moved, 3 * (64 + 32) * 512 * 2);
}

TEST(CostModel, PersistentBlocksNeverOutnumberTheSmsOrTheTiles) {
  const runtime::Gpu& gpu = known_gpu("H100");
  const auto ctas = [&](int batch, bool persistent) {
    const Problem problem = problem_of({DType::fp16, batch, 256, 256, 5, 5, 128});
    return cost_of(shape_of(problem), HopperConfig{.persistent = persistent}, gpu).ctas;
  };
  EXPECT_EQ(ctas(1, true), 10);
  EXPECT_EQ(ctas(100, true), gpu.sm_count);
  EXPECT_EQ(ctas(100, false), 1000);
}

TEST(CostModel, TakesTheCausalStepsThatTheKernelTakes) {
  for (const int seq_q : {1, 128, 129, 1000}) {
    for (const int seq_k : {1, 32, 500, 3000}) {
      int steps = 0;
      for (int first = 0; first < seq_q; first += 128) {
        const device::Sequence sequence({0, seq_q}, {0, seq_k}, seq_k - seq_q, {});
        steps += device::blocks_meeting<32>(
                     sequence.seen_by_any<device::Variant{.causal = true}>({first, first + 128}))
                     .end;
      }
      const Problem problem = problem_of({DType::fp16, 2, seq_q, seq_k, 3, 1, 128, true});
      EXPECT_EQ(ampere_cost(problem, {.B_r = 128, .B_c = 32}).steps, 6 * steps);
    }
  }
}

TEST(Occupancy, RegistersComeInGranulesFromFourPartitions) {
  const runtime::Gpu& gpu = known_gpu("H100");
  EXPECT_EQ(occupancy_of(128, 168, 0, gpu).ctas_per_sm(), 3);
  EXPECT_EQ(occupancy_of(128, 169, 0, gpu).ctas_per_sm(), 2);
  EXPECT_EQ(occupancy_of(32, 200, 0, gpu).ctas_per_sm(), 8);
}

TEST(Occupancy, EachBlockReservesAKibibyte) {
  const runtime::Gpu& gpu = known_gpu("RTX 4090");
  EXPECT_EQ(occupancy_of(128, 32, 49 << 10, gpu).ctas_per_sm(), 2);
  EXPECT_EQ(occupancy_of(128, 32, (49 << 10) + 1, gpu).ctas_per_sm(), 1);
  EXPECT_EQ(occupancy_of(128, 32, 100 << 10, gpu).ctas_per_sm(), 0);
}

TEST(Occupancy, ThreadsAndBlocksHaveLimitsOfTheirOwn) {
  EXPECT_EQ(occupancy_of(256, 16, 0, known_gpu("A100")).ctas_per_sm(), 8);
  EXPECT_EQ(occupancy_of(256, 16, 0, known_gpu("RTX 3090")).ctas_per_sm(), 6);
  EXPECT_EQ(occupancy_of(32, 16, 0, known_gpu("RTX 3090")).ctas_per_sm(), 16);
}

}  // namespace
}  // namespace tileattn::cuda
