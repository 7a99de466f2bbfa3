#include "cuda/plan.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <set>
#include <thread>

#include "cuda/sm90/family.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "cuda/tools/reachable_kernels.hpp"
#include "cuda/tools/typical_shapes.hpp"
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
  reversed.seq_q = 1;
  reversed.seq_k = 256;  // it is not decoded, or it would need a workspace that a copy does not
  EXPECT_THAT(kernels_of(reversed), ElementsAre("ampere_forward"));
}

TEST(Plan, DecodesFewQueriesOnceTheKeysPayForASecondLaunch) {
  for (const char* gpu : {"H100", "A100"}) {
    EXPECT_EQ(kernels_of(sized(8, 256), {}, gpu).size(), 1);
    EXPECT_THAT(kernels_of(sized(8, 257), {}, gpu), ElementsAre("decode", "combine"));
    EXPECT_EQ(kernels_of(sized(9, 4096), {}, gpu).size(), 1);
  }
  EXPECT_THAT(kernels_of(sized(1, 4096), Family::hopper), ElementsAre("hopper_forward"));
  EXPECT_THAT(kernels_of(for_training(sized(1, 4096))), ElementsAre("hopper_forward"));
}

TEST(Plan, GivesAWarpToEachHeadWhereATileWouldBeNearlyEmpty) {
  const auto is_short = [](ProblemShape shape, const KernelChoice& choice = {}, int dim = 64) {
    shape.dim = shape.dim_v = dim;
    return kernels_of(shape, choice).front() == "short_forward";
  };
  for (const int length : {1, 16, 49, 64}) {
    EXPECT_TRUE(is_short(sized(length, length)));
    EXPECT_TRUE(is_short(for_training(sized(length, length, "bias+dropout"))));
    EXPECT_FALSE(is_short(sized(length, 65)));
    EXPECT_FALSE(is_short(sized(65, length)));
  }
  EXPECT_TRUE(is_short(sized(32, 64), {}, 128));
  EXPECT_FALSE(is_short(sized(64, 64), {}, 128));  // an SM would hold too few warps

  ProblemShape invariant = sized(16, 16);
  invariant.batch_invariant = true;
  for (const ProblemShape& shape : {invariant, sized(16, 0), sized(16, 16, "varlen"),
                                    sized(16, 16, "paged"), backward_of(sized(16, 16))}) {
    EXPECT_FALSE(is_short(shape));
  }
  EXPECT_FALSE(is_short(sized(16, 16), {}, 136));
  EXPECT_FALSE(is_short(sized(16, 16), Family::hopper));
}

TEST(Plan, HasAConfigToTuneEvenWhereNoTiledFamilyRuns) {
  const runtime::Gpu& gpu = known_gpu("H100");
  EXPECT_EQ(tiled_config(sized(16, 16), gpu), make_plan(sized(999, 16), gpu).config);
}

TEST(Plan, AlwaysDecodesTheShortRequestsOfACache) {
  for (const int keys : {0, 16, 4096}) {
    EXPECT_THAT(kernels_of(sized(1, keys, "paged"), Family::hopper),
                ElementsAre("decode", "combine"));
    EXPECT_THAT(kernels_of(sized(999, keys, "paged+varlen")),
                ElementsAre("decode", "hopper_forward", "combine"));
  }
}

TEST(Plan, GivesWayToAFamilyThatReadsThePages) {
  ProblemShape prefill = sized(512, 512, "paged");
  EXPECT_THAT(kernels_of(prefill), ElementsAre("hopper_forward", "spoil_bad_requests"));
  prefill.has_aligned_pages = false;
  EXPECT_THAT(kernels_of(prefill, Family::hopper),
              ElementsAre("ampere_forward", "spoil_bad_requests"));
}

TEST(Plan, SurroundsABackwardPassWithWhatItsProblemNeeds) {
  EXPECT_THAT(kernels_of(backward_of(sized(512, 512))),
              ElementsAre("prepare_backward", "hopper_backward"));
  ProblemShape packed = backward_of(sized(9999, 9999, "varlen+sinks"));
  packed.batch = 1000;
  EXPECT_THAT(kernels_of(packed, Family::ampere),
              ElementsAre("count_sequences", "prepare_backward", "ampere_backward_keys",
                          "ampere_backward_queries", "finish_key_gradients", "sink_gradient"));
  EXPECT_THAT(kernels_of(backward_of(sized(0, 512))), ElementsAre("finish_key_gradients"));
}

TEST(Plan, NeedsACounterInAGraphOnlyForManyUnevenTiles) {
  const auto bytes = [](const ProblemShape& shape) {
    const Plan plan = make_plan(shape, known_gpu("H100"));
    return std::pair(plan.workspace_bytes, plan.workspace_bytes_in_graph);
  };
  ProblemShape packed = sized(512, 512, "varlen");
  EXPECT_THAT(bytes(sized(512, 512)), testing::Pair(0, 0));
  EXPECT_THAT(bytes(packed), testing::Pair(0, 16));
  packed.batch = 2;
  EXPECT_THAT(bytes(packed), testing::Pair(0, 0));
}

// A caller may ask for the size once, and then tune or name a family.
TEST(Plan, NeedsTheSameWorkspaceForAForwardPassInEveryFamily) {
  for (const char* features : {"varlen", "key_range", "paged", "paged+varlen"}) {
    const ProblemShape shape = sized(512, 512, features);
    const Plan hopper = make_plan(shape, known_gpu("H100"), {Family::hopper});
    const Plan ampere = make_plan(shape, known_gpu("H100"), {Family::ampere});
    EXPECT_EQ(ampere.workspace_bytes, hopper.workspace_bytes) << features;
    EXPECT_EQ(ampere.workspace_bytes_in_graph, hopper.workspace_bytes_in_graph) << features;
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
    prefill.has_aligned_pages = false;
    EXPECT_EQ(plan(prefill, known_gpu("H100"), chosen)->config, tuned);
  });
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
  return sm90::choose_folding(sm90::HopperFamily(), shape, known_gpu("H100"));
}

TEST(Folding, FillsTilesWithAGroupAndTheGpuWithSplits) {
  ProblemShape shape = sized(16, 8192);
  shape.heads = 64;
  EXPECT_THAT(folding_of(shape), testing::Optional(testing::FieldsAre(testing::_, 8, 1, 64)));
  shape.batch = 1;
  EXPECT_THAT(folding_of(shape).value().splits, testing::AllOf(testing::Ge(8), testing::Le(16)));
  EXPECT_THAT(kernels_of(shape), ElementsAre("hopper_forward", "hopper_combine"));
  shape.has_workspace = false;
  EXPECT_EQ(make_plan(shape, known_gpu("H100")).workspace_bytes, 0);
  EXPECT_THAT(kernels_of(shape), ElementsAre("hopper_forward"));
  shape.has_workspace = shape.batch_invariant = true;
  EXPECT_FALSE(folding_of(shape));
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

class RandomPlans : public testing::Test {
 protected:
  int up_to(int most) { return std::uniform_int_distribution(1, most)(random_); }

  ProblemShape random_shape() {
    ProblemShape shape = typical_shape({DType::bf16, 32 << up_to(3), up_to(2) == 1});
    shape.batch_invariant = false;
    shape.batch = up_to(4);
    shape.kv_heads = up_to(4);
    shape.heads = shape.kv_heads * up_to(16);
    shape.seq_q = up_to(1 << up_to(14));
    shape.seq_k = up_to(1 << up_to(16));
    return shape;
  }

 private:
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed)
};

// A workspace's size is asked for the whole GPU, and a call lays it out for its context's SMs.
TEST_F(RandomPlans, NeedNoMoreWorkspaceOnAPartOfTheGpu) {
  const runtime::Gpu& whole = known_gpu("H100");
  int smaller = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    runtime::Gpu part = whole;
    part.sm_count = up_to(whole.sm_count);
    ProblemShape decode = with_features(random_shape(), "paged");
    decode.seq_q = up_to(4);
    decode.batch_invariant = up_to(2) == 1;
    for (const ProblemShape& shape : {backward_of(random_shape()), decode}) {
      const Plan on_part = make_plan(shape, part);
      if (on_part.config) continue;  // a forward kernel, which can do without
      const std::size_t of_part = on_part.workspace_bytes;
      const std::size_t of_whole = make_plan(shape, whole).workspace_bytes;
      EXPECT_LE(of_part, of_whole) << "trial " << trial;
      smaller += of_part < of_whole ? 1 : 0;
    }
  }
  EXPECT_GT(smaller, 100);
}

TEST_F(RandomPlans, KeepTheirKvSplitsWithinFortyMebibytes) {
  for (int trial = 0; trial < 5000; ++trial) {
    ProblemShape shape = random_shape();
    shape.seq_q += 8;
    shape.dim = shape.dim_v = std::min<std::int64_t>(shape.dim, 128);
    if (up_to(2) == 1) shape = with_features(shape, up_to(2) == 1 ? "varlen" : "paged");
    ASSERT_LE(make_plan(shape, known_gpu("H100")).workspace_bytes, 40U << 20) << trial;
  }
}

TEST_F(RandomPlans, HaveOnlyKernelsThatPrecompilingReaches) {
  const std::vector<std::string> features{"window", "varlen+sinks", "bias+key_mask", "paged",
                                          "paged+varlen+softcap"};
  for (const char* name : {"H100", "RTX 4090"}) {
    const runtime::Gpu& gpu = known_gpu(name);
    std::set<std::string> reached;
    for (const KernelSpec& kernel :
         reachable_kernels(gpu, {.dtype = DType::bf16, .features = features, .backward = true})) {
      reached.insert(kernel.name());
    }
    for (int trial = 0; trial < 3000; ++trial) {
      ProblemShape shape = with_features(random_shape(), features[up_to(5) - 1]);
      if (up_to(2) == 1) shape.dim_v = std::int64_t{8} * up_to(static_cast<int>(shape.dim / 8));
      if (up_to(4) == 1) shape.batch = 1000;
      shape.has_tma_strides = up_to(8) > 1;
      shape.batch_invariant = up_to(2) == 1;
      if (!shape.features.paged && up_to(2) == 1)
        shape = (up_to(2) == 1 ? for_training : backward_of)(shape);
      for (const Launch& launch : make_plan(shape, gpu).launches) {
        ASSERT_TRUE(reached.contains(launch.kernel.name())) << launch.kernel.name();
      }
    }
  }
}

}  // namespace
}  // namespace tileattn::cuda
