#include "cuda/plan.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "cuda/common/backward.hpp"
#include "cuda/families.hpp"
#include "cuda/sm90/family.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "cuda/tools/typical_shapes.hpp"
#include "planned_shapes.hpp"
#include "runtime_support.hpp"

namespace tileattn::cuda {
namespace {

using testing::ElementsAre;

std::vector<std::string_view> kernels_of(const ProblemShape& shape, const KernelChoice& choice = {},
                                         std::string_view gpu = "H100") {
  std::vector<std::string_view> names;
  for (const Launch& launch : make_plan(shape, known_gpu(gpu), {choice}).launches) {
    names.push_back(launch.kernel.kind->name);
  }
  return names;
}

ProblemShape sized(std::int64_t seq_q, std::int64_t seq_k, std::string_view features = "") {
  const ProblemShape shape{.batch = 64,
                           .seq_q = seq_q,
                           .seq_k = seq_k,
                           .heads = 8,
                           .kv_heads = 8,
                           .dim = 128,
                           .dim_v = 128};
  return features.empty() ? shape : with_features(shape, features);
}

TEST(Plan, TakesTheCheapestFamilyThatCanRun) {
  EXPECT_THAT(kernels_of(sized(512, 512)), ElementsAre("hopper_forward"));
  EXPECT_THAT(kernels_of(sized(512, 512), {}, "A100"), ElementsAre("ampere_forward"));
  ProblemShape reversed = sized(512, 512);
  reversed.has_tma_strides = false;
  EXPECT_THAT(kernels_of(reversed), ElementsAre("ampere_forward"));
  EXPECT_THROW(kernels_of(reversed, Family::hopper), Error);
}

// Otherwise a call could need a workspace that a contiguous copy of it does not.
TEST(Plan, DecodesOrNotWhateverTheStrides) {
  for (const int queries : {1, 16, 64}) {
    for (const int keys : {128, 512, 4096}) {
      ProblemShape reversed = sized(queries, keys);
      reversed.has_tma_strides = false;
      EXPECT_EQ(kernels_of(reversed).front() == "decode",
                kernels_of(sized(queries, keys)).front() == "decode");
    }
  }
}

TEST(Plan, SplitsNoRequestOfALargeBatchWithASmallCache) {
  EXPECT_THAT(kernels_of(sized(1, 512, "paged")), ElementsAre("decode"));
  // One of these requests might have most of the keys.
  EXPECT_THAT(kernels_of(sized(1, 1 << 15, "paged")), ElementsAre("decode", "combine"));
}

TEST(Plan, TakesSmallTilesForVeryShortPackedSequencesThatCannotBeFolded) {
  const auto kernel_of = [](int length, int kv_heads) {
    ProblemShape shape = sized(400 * length, 400 * length, "varlen");
    shape.batch = 400;
    shape.kv_heads = kv_heads;
    return kernels_of(shape).front();
  };
  EXPECT_EQ(kernel_of(16, 8), "ampere_forward");
  EXPECT_EQ(kernel_of(16, 2), "hopper_forward");
  EXPECT_EQ(kernel_of(200, 8), "hopper_forward");
}

TEST(Plan, DecodesDraftTokensInTwoPassesOnlyOverFewKeys) {
  const auto kernel_of = [](int keys) {
    ProblemShape shape = sized(13, keys, "paged");
    shape.batch = 1;
    shape.heads = 32;
    shape.kv_heads = 4;
    return kernels_of(shape).front();
  };
  EXPECT_EQ(kernel_of(2048), "decode");
  EXPECT_EQ(kernel_of(65536), "hopper_forward");

  ProblemShape prompt = sized(72, 72);
  prompt.batch = 1;
  EXPECT_THAT(kernels_of(prompt, {}, "RTX 4090"), ElementsAre("ampere_forward"));
}

TEST(Plan, TakesTheTilesOfLongSequencesWhereTheyWasteLess) {
  const auto rows_of_tile = [](int length) {
    ProblemShape shape = sized(length, length);
    shape.dim = shape.dim_v = 64;
    return make_plan(shape, known_gpu("H100")).config.value().get_if<HopperConfig>()->B_r;
  };
  EXPECT_EQ(rows_of_tile(150), 192);
  EXPECT_EQ(rows_of_tile(250), 128);
}

TEST(Plan, DecodesFewQueriesOnceTheKeysPayForASecondLaunch) {
  ProblemShape few = sized(8, 128);
  few.batch = 1;
  EXPECT_EQ(kernels_of(few).size(), 1);
  few.seq_k = 4096;
  for (const char* gpu : {"H100", "A100"}) {
    EXPECT_THAT(kernels_of(few, {}, gpu), ElementsAre("decode", "combine"));
    EXPECT_EQ(kernels_of(sized(65, 4096), {}, gpu).size(), 1);
  }
  EXPECT_THAT(kernels_of(sized(1, 4096), Family::hopper), ElementsAre("hopper_forward"));
  EXPECT_THAT(kernels_of(for_training(sized(1, 4096))), ElementsAre("hopper_forward"));
}

TEST(Plan, DecodesTheUsualStepsOfServing) {
  for (const std::int64_t batch : {1, 8, 32, 256}) {
    for (const int keys : {512, 4096, 131072}) {
      for (const auto& [group, kv_heads] : {std::pair(1, 32), {4, 8}, {8, 1}, {16, 4}, {48, 1}}) {
        if (group == 48 && batch == 256 && keys == 4096) continue;  // a near tie with folding
        ProblemShape shape = sized(1, keys, "paged");
        shape.batch = batch;
        shape.kv_heads = kv_heads;
        shape.heads = std::int64_t{group} * kv_heads;
        EXPECT_EQ(kernels_of(shape).front(), "decode") << batch << ' ' << keys << ' ' << group;
      }
    }
  }
}

TEST(Plan, DecodesOneQueryOnManyKeysInAnyBatch) {
  ProblemShape step = sized(1, 4096);
  step.heads = 32;
  for (step.batch = 1; step.batch <= 64; ++step.batch) {
    EXPECT_EQ(kernels_of(step).front(), "decode") << step.batch;
  }
}

TEST(Plan, GivesAWarpToEachHeadWhereATileWouldBeNearlyEmpty) {
  const auto is_short = [](ProblemShape shape, const KernelChoice& choice = {}, int dim = 64) {
    shape.dim = shape.dim_v = dim;
    return kernels_of(shape, choice).front() == "short_forward";
  };
  for (const int length : {1, 16, 49, 64}) {
    ProblemShape many = sized(length, length);
    many.batch = 1024;
    EXPECT_TRUE(is_short(many));
    EXPECT_TRUE(is_short(for_training(with_features(many, "bias+dropout"))));
    EXPECT_FALSE(is_short(sized(length, 65)));
  }

  const ProblemShape invariant = sized(16, 16, "batch_invariant+bias");
  for (const ProblemShape& shape :
       {invariant, sized(16, 0), sized(16, 16, "varlen"), sized(16, 16, "paged")}) {
    EXPECT_FALSE(is_short(shape));
  }
  EXPECT_FALSE(is_short(sized(16, 16), {}, 136));
  EXPECT_FALSE(is_short(sized(16, 16), Family::hopper));
}

TEST(Plan, DifferentiatesShortSequencesInOneKernel) {
  for (const int length : {1, 16, 49, 64}) {
    EXPECT_THAT(kernels_of(backward_of(sized(length, length, "key_range+bias+dropout"))),
                ElementsAre("short_backward"));
  }
  EXPECT_THAT(kernels_of(with_shared_bias(sized(49, 49, "sinks"))),
              ElementsAre("short_backward", "sum_partials", "sum_partials"));

  ProblemShape lone = backward_of(sized(4096, 16));  // a few warps would walk all its queries
  lone.batch = 1;
  ProblemShape by_key = with_shared_bias(sized(49, 49));
  by_key.d_bias_sums[2] = true;
  for (const ProblemShape& shape : {lone, by_key, backward_of(sized(16, 65))}) {
    EXPECT_EQ(kernels_of(shape).front(), "prepare_backward");
  }
  EXPECT_EQ(kernels_of(backward_of(sized(64, 64)), {}, "RTX 4090").front(), "prepare_backward");
}

TEST(Plan, SplitsTheGradientOfASmallBiasInABoundedWorkspace) {
  EXPECT_THAT(kernels_of(with_shared_bias(sized(197, 197))),
              ElementsAre("prepare_backward", "hopper_backward", "bias_gradient", "sum_partials"));
  EXPECT_EQ(kernels_of(with_shared_bias(sized(4096, 4096))).back(), "bias_gradient");
  for (const int length : {49, 100}) {
    ProblemShape shape = with_shared_bias(sized(length, length));
    shape.batch = 1 << 16;
    const std::size_t bytes = make_plan(shape, known_gpu("H100")).workspace_bytes;
    shape.wants_d_bias = false;
    EXPECT_LE(bytes - make_plan(shape, known_gpu("H100")).workspace_bytes, 20U << 20) << length;
  }
}

TEST(Plan, HasAConfigToTuneEvenWhereNoTiledFamilyRuns) {
  const runtime::Gpu& gpu = known_gpu("H100");
  EXPECT_EQ(tiled_config(sized(16, 16), gpu),
            make_plan(sized(16, 16), gpu, {Family::hopper}).config);
}

TEST(Plan, AlwaysDecodesTheShortRequestsOfACache) {
  for (const int keys : {0, 16, 4096}) {
    std::vector<std::string_view> expected{"decode"};
    if (keys == 4096) expected.emplace_back("combine");
    EXPECT_EQ(kernels_of(sized(1, keys, "paged"), Family::hopper), expected) << keys;
    EXPECT_THAT(kernels_of(sized(999, keys, "paged+varlen")),
                testing::IsSupersetOf({"decode", "hopper_forward", "combine"}));
  }
}

TEST(Plan, LeavesASmallMixedBatchToFoldedTiles) {
  const auto first_kernel = [](int requests, int chunk, int kv_heads, std::string_view gpu) {
    ProblemShape shape = sized(chunk + requests, 1 << 15, "paged+varlen");
    shape.batch = 1 + requests;
    shape.kv_heads = kv_heads;
    shape.heads = 4 * kv_heads;
    return kernels_of(shape, {}, gpu).front();
  };
  EXPECT_EQ(first_kernel(5, 64, 1, "H100"), "hopper_forward");
  EXPECT_EQ(first_kernel(5, 64, 1, "A100"), "decode");
  EXPECT_EQ(first_kernel(64, 1024, 8, "H100"), "decode");
}

TEST(Plan, GivesLoaderWarpsToABatchInvariantDecodeThatLeavesSmsIdle) {
  const auto threads_for = [](int batch) {
    ProblemShape shape = sized(1, 4096, "paged+batch_invariant");
    shape.batch = batch;
    return make_plan(shape, known_gpu("H100")).launches.front().kernel.threads;
  };
  EXPECT_EQ(threads_for(2), 2 * threads_for(64));
}

TEST(Plan, SpreadsCausalTilesEvenlyOverTheSms) {
  const runtime::Gpu& gpu = known_gpu("H100");
  std::mt19937 random(0);
  const auto draw = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 500; ++trial) {
    const int heads = draw(1 << draw(9));
    const int blocks = draw(1 << draw(4));
    const int context = draw(2) == 1 ? 0 : 3 * blocks + draw(256);  // none or a long one, in blocks
    const ProblemShape shape = [&] {
      ProblemShape causal = sized(128 * blocks, 128 * (context + blocks));
      causal.features.causal = true;
      causal.is_top_left = context == 0;
      if (causal.is_top_left) causal.seq_k *= draw(8);
      return causal;
    }();
    const device::PersistentScheduler schedule(
        1, heads, blocks, sm90::choose_pairing(shape, heads * blocks, gpu), gpu.sm_count);
    int slowest = 0;
    for (std::uint32_t worker = 0; worker < schedule.workers(); ++worker) {
      int steps = 0;
      schedule.for_each_tile(worker,
                             [&](device::TileIndex at) { steps += context + at.block + 1; });
      slowest = std::max(slowest, steps);
    }
    const double mean = heads * blocks * (context + (blocks + 1) / 2.0) / gpu.sm_count;
    EXPECT_LE(slowest, 1.1 * mean + context + blocks) << heads << " " << blocks << " " << context;
  }
}

TEST(Plan, GivesWayToAFamilyThatReadsThePages) {
  ProblemShape prefill = sized(512, 512, "paged");
  EXPECT_THAT(kernels_of(prefill), ElementsAre("hopper_forward", "spoil_bad_requests"));
  prefill.has_aligned_pages = false;
  EXPECT_EQ(kernels_of(prefill).front(), "hopper_forward");
  prefill.has_numbered_rows = false;
  EXPECT_THAT(kernels_of(prefill, Family::hopper),
              ElementsAre("ampere_forward", "spoil_bad_requests"));
}

TEST(Plan, SurroundsABackwardPassWithWhatItsProblemNeeds) {
  ProblemShape dense = backward_of(sized(512, 512));
  EXPECT_THAT(kernels_of(dense),
              ElementsAre("prepare_backward", "prepare_backward", "hopper_backward"));
  dense.batch = 2;  // whose tiles all begin at once
  EXPECT_THAT(kernels_of(dense), ElementsAre("prepare_backward", "hopper_backward"));
  ProblemShape packed = backward_of(sized(9999, 9999, "varlen+sinks"));
  packed.batch = 1000;
  EXPECT_THAT(kernels_of(packed, Family::ampere),
              ElementsAre("count_sequences", "prepare_backward", "ampere_backward_keys",
                          "ampere_backward_queries", "finish_key_gradients", "sink_gradient"));
  EXPECT_THAT(kernels_of(backward_of(sized(0, 512))), ElementsAre("finish_key_gradients"));
}

// A caller may ask for the size once, and then tune or name a family.
TEST(Plan, SplitsAGroupWhoseSumOfKeyGradientsWouldBeTooLong) {
  ProblemShape shape = sized(16384, 16384);
  shape.dtype = DType::fp16;
  shape.is_backward = true;
  shape.kv_heads = 1;
  const auto splits = [&] { return BackwardWorkspace(shape, known_gpu("H100")).splits; };
  EXPECT_EQ(splits().count, 1);
  shape.heads = 24;
  EXPECT_EQ(splits().query_heads, 8);
  EXPECT_TRUE(splits().are_fp32);
  shape.dtype = DType::bf16;
  EXPECT_EQ(splits().count, 1);
}

TEST(Plan, NeedsNoMoreWorkspaceForAForwardPassInANamedFamily) {
  for (const char* features : {"varlen", "key_range", "paged", "paged+varlen"}) {
    const ProblemShape shape = sized(512, 512, features);
    const Plan hopper = make_plan(shape, known_gpu("H100"), {Family::hopper});
    const Plan ampere = make_plan(shape, known_gpu("H100"), {Family::ampere});
    EXPECT_LE(ampere.workspace_bytes, hopper.workspace_bytes) << features;
    EXPECT_LE(hopper.workspace_bytes, make_plan(shape, known_gpu("H100")).workspace_bytes)
        << features;
  }
}

TEST(Plan, TakesTheTunedConfigWhereAChosenOneGivesWay) {
  runtime::in_fresh_process([] {
    const Config chosen = HopperConfig{.dtype = DType::bf16};
    const Config tuned = AmpereConfig{.dtype = DType::bf16, .B_c = 32};
    const runtime::TemporaryFolder folder;
    const auto file = folder.path() / "tuning.txt";
    std::ofstream(file) << "sm_90 | none | medium | " << tuned.str() << '\n';
    const runtime::ScopedVariable variable("TILEATTN_TUNING_TABLE", file.c_str());

    ProblemShape prefill = sized(512, 512, "paged");
    EXPECT_EQ(plan(prefill, known_gpu("H100"), chosen)->config, chosen);
    prefill.has_tma_strides = false;
    EXPECT_EQ(plan(prefill, known_gpu("H100"), chosen)->config, tuned);
  });
}

TEST(Plan, RefusesACallThatIsTooLargeForItsCosts) {
  ProblemShape shape = sized(1 << 24, 1 << 24, "paged");
  shape.batch = 100'000;
  shape.heads = 64;
  EXPECT_THAT([&] { make_plan(shape, known_gpu("H100")); },
              runtime::ThrowsErrorWith("split the batch"));
}

TEST(Plan, NamesAForcedConfigThatDoesNotFit) {
  const Preferences forced{Config(AmpereConfig{.d_head = 64}), "TILEATTN_CONFIG"};
  EXPECT_THAT([&] { make_plan(sized(512, 512), known_gpu("H100"), forced); },
              runtime::ThrowsErrorWith("TILEATTN_CONFIG is ", "but this call needs dtype"));
}

TEST(Plan, IsMadeWhileItsThreadExits) {
  struct LastCall {
    ~LastCall() { EXPECT_EQ(plan(sized(512, 512), known_gpu("H100"), {})->launches.size(), 1); }
  };
  std::thread([] {
    thread_local const LastCall last;  // is destroyed after the memo, which is made after it
    plan(sized(512, 512), known_gpu("H100"), {});
  }).join();
}

std::optional<sm90::FoldedTiles> folding_of(const ProblemShape& shape) {
  return sm90::choose_tiles(sm90::HopperFamily(), shape, known_gpu("H100")).folded;
}

TEST(Folding, FillsTilesWithAGroupAndTheGpuWithSplits) {
  ProblemShape shape = sized(16, 8192);
  shape.heads = 64;
  EXPECT_EQ(folding_of(shape).value().heads, 8);
  EXPECT_EQ(folding_of(shape).value().slots, 0);
  shape.batch = 1;
  EXPECT_THAT(folding_of(shape).value().slots, testing::AllOf(testing::Ge(64), testing::Le(132)));
  EXPECT_THAT(kernels_of(shape), ElementsAre("hopper_forward", "hopper_combine"));
  shape.has_workspace = false;
  EXPECT_EQ(make_plan(shape, known_gpu("H100")).workspace_bytes, 0);
  EXPECT_THAT(kernels_of(shape), ElementsAre("hopper_forward"));
  shape.has_workspace = shape.features.invariant = true;
  EXPECT_EQ(folding_of(shape).value().split_blocks, device::segment_blocks(128));
}

TEST(Folding, LeavesFewRowsEmptyWhateverTheGroup) {
  int checked = 0;
  for (int group = 1; group <= 128; ++group) {
    for (const int queries : {17, 65, 147, 541}) {
      ProblemShape shape = sized(queries, 32768);
      shape.batch = shape.kv_heads = 1;
      shape.heads = group;
      const auto folded = folding_of(shape);
      if (!folded) continue;
      ++checked;
      const int rows = folded->config.get_if<HopperConfig>()->B_r;
      const int tiles =
          device::ceil_div(group, folded->heads) * device::ceil_div(queries, folded->queries);
      EXPECT_LE(tiles, 1.15 * device::ceil_div(group * queries, rows) + 1)
          << group << " " << queries;
    }
  }
  EXPECT_GT(checked, 400);
}

TEST(Folding, TakesDraftTokensForWhichTheDecodeKernelWouldReadTheKeysTwice) {
  ProblemShape shape = sized(8, 8192, "paged");
  shape.heads = 16 * shape.kv_heads;
  EXPECT_EQ(kernels_of(shape).front(), "hopper_forward");
}

TEST(Folding, LeavesCallsThatFillTheGpu) {
  for (const int length : {512, 2048, 16384}) {
    ProblemShape shape = sized(length, length);
    shape.heads = 32;
    for (const bool causal : {false, true}) {
      shape.features.causal = causal;
      EXPECT_FALSE(folding_of(shape)) << length;
    }
  }
}

TEST(Plan, IsMemoisedByShapeGpuAndChoice) {
  const runtime::Gpu& gpu = known_gpu("H100");
  const auto first = plan(sized(512, 512), gpu, {});
  EXPECT_EQ(plan(sized(512, 512), gpu, {}), first);
  EXPECT_EQ(plan(sized(512, 512), gpu, Family::ampere)->config.value().family(), Family::ampere);
  EXPECT_EQ(plan(sized(512, 512), known_gpu("A100"), {})->config.value().family(), Family::ampere);
  for (int keys = 1; keys < 2000; ++keys)
    ASSERT_EQ(plan(sized(1, keys), gpu, {})->shape.seq_k, keys);
  EXPECT_EQ(first->shape, sized(512, 512));  // it outlives its place in the memo
}

}  // namespace
}  // namespace tileattn::cuda
