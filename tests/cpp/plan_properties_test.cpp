// What holds for the plan of any shape.
#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <set>

#include "cuda/families.hpp"
#include "cuda/plan.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "cuda/tools/reachable_kernels.hpp"
#include "cuda/tools/typical_shapes.hpp"
#include "device/shared/invariance.hpp"
#include "planned_shapes.hpp"

namespace tileattn::cuda {
namespace {

class RandomPlans : public testing::Test {
 protected:
  int up_to(int most) { return std::uniform_int_distribution(1, most)(random_); }

  ProblemShape random_shape() {
    ProblemShape shape = typical_shape({DType::bf16, 16 << up_to(4), up_to(2) == 1});
    shape.is_typical = false;
    shape.batch = up_to(4);
    shape.kv_heads = up_to(4);
    shape.heads = shape.kv_heads * up_to(1 << up_to(6));
    shape.seq_q = up_to(1 << up_to(14));
    shape.seq_k = up_to(1 << up_to(16));
    return shape;
  }

 private:
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(RandomPlans, WalkTheSameBlocksOfKeysIfTheyAreBatchInvariant) {
  for (int trial = 0; trial < 3000; ++trial) {
    constexpr std::array kFeatures{"sinks", "paged", "varlen", "paged+varlen", "softcap+window"};
    ProblemShape shape = with_features(random_shape(), kFeatures.at(up_to(5) - 1));
    shape.features.invariant = true;
    const runtime::Gpu& gpu = known_gpu(std::array{"H100", "A100", "sm_89"}.at(up_to(3) - 1));
    const Plan plan = make_plan(shape, gpu);
    for (const Launch& launch : plan.launches)
      ASSERT_LE(launch.kernel.shared_bytes, gpu.shared_bytes_per_cta);
    if (!plan.config) continue;
    ASSERT_EQ(family_named(plan.config->family()).footprint(*plan.config, {}).B_c,
              device::invariant_block_keys(shape.d_head()));
  }
}

// A workspace's size is asked for the whole GPU, and a call lays it out for its context's SMs.
TEST_F(RandomPlans, NeedNoMoreWorkspaceOnAPartOfTheGpu) {
  const runtime::Gpu& whole = known_gpu("H100");
  int smaller = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    runtime::Gpu part = whole;
    part.sm_count = up_to(whole.sm_count);
    ProblemShape decode = with_features(random_shape(), "paged");
    decode.seq_q = up_to(4);
    decode.features.invariant = up_to(2) == 1;
    for (const ProblemShape& shape :
         {backward_of(random_shape()), with_shared_bias(random_shape()), decode}) {
      const Plan on_part = make_plan(shape, part);
      const Plan on_whole = make_plan(shape, whole);
      if (on_part.config || on_whole.config) continue;  // a forward kernel, which can do without
      const std::size_t of_part = on_part.workspace_bytes;
      const std::size_t of_whole = on_whole.workspace_bytes;
      EXPECT_LE(of_part, of_whole) << "trial " << trial;
      smaller += of_part < of_whole ? 1 : 0;
    }
  }
  EXPECT_GT(smaller, 100);
}

TEST_F(RandomPlans, NeedNoMoreWorkspaceForShortSequencesOnAPartOfTheGpu) {
  for (int trial = 0; trial < 5000; ++trial) {
    runtime::Gpu part = known_gpu("H100");
    part.sm_count = up_to(part.sm_count);
    ProblemShape shape = random_shape();
    shape.batch = up_to(1 << up_to(12));
    shape.seq_q = up_to(1 << up_to(10));
    shape.seq_k = up_to(64);
    if (up_to(2) == 1) shape.heads = shape.kv_heads;
    shape = up_to(2) == 1 ? with_shared_bias(shape) : backward_of(with_features(shape, "sinks"));
    ASSERT_LE(make_plan(shape, part).workspace_bytes,
              make_plan(shape, known_gpu("H100")).workspace_bytes)
        << "trial " << trial;
  }
}

// Tuning may change the family after a caller has asked for the size.
TEST_F(RandomPlans, NeedNoMoreWorkspaceForAMixedBatchInTheAmpereFamily) {
  for (int trial = 0; trial < 2000; ++trial) {
    ProblemShape shape = with_features(random_shape(), "paged+varlen");
    shape.batch = up_to(100);
    ASSERT_LE(make_plan(shape, known_gpu("H100"), {Family::ampere}).workspace_bytes,
              make_plan(shape, known_gpu("H100")).workspace_bytes)
        << trial;
  }
}

TEST_F(RandomPlans, KeepTheirKvSplitsWithinTheDocumentedSize) {
  for (int trial = 0; trial < 5000; ++trial) {
    ProblemShape shape = random_shape();
    shape.seq_q += 8;
    shape.dim = shape.dim_v = std::min<std::int64_t>(shape.dim, 128);
    if (up_to(2) == 1) shape = with_features(shape, up_to(2) == 1 ? "varlen" : "paged");
    ASSERT_LE(make_plan(shape, known_gpu("H100")).workspace_bytes, 56U * 1000 * 1000) << trial;
  }
}

TEST_F(RandomPlans, HaveOnlyKernelsThatPrecompilingReaches) {
  const std::vector<std::string> features{
      "window",          "varlen+sinks",          "bias+key_mask", "paged", "paged+varlen+softcap",
      "batch_invariant", "batch_invariant+paged", "mask"};
  for (const auto& [name, dtype] :
       {std::pair{"H100", DType::bf16}, {"RTX 4090", DType::bf16}, {"A100", DType::fp16}}) {
    const runtime::Gpu& gpu = known_gpu(name);
    std::set<std::string> reached;
    for (const KernelSpec& kernel :
         reachable_kernels(gpu, {.dtype = dtype, .features = features, .backward = true})) {
      reached.insert(kernel.name());
    }
    for (int trial = 0; trial < 3000; ++trial) {
      ProblemShape shape = with_features(random_shape(), features[up_to(8) - 1]);
      shape.dtype = dtype;
      if (up_to(2) == 1) shape.dim_v = std::int64_t{8} * up_to(static_cast<int>(shape.dim / 8));
      if (up_to(4) == 1) shape.batch = 1000;
      shape.has_tma_strides = up_to(8) > 1;
      shape.has_aligned_pages = up_to(2) == 1;
      if (up_to(4) == 1) shape.heads = shape.kv_heads * up_to(100);
      if (shape.packed() && shape.features.paged && up_to(2) == 1) {
        shape.seq_q = shape.batch;
        shape.max_seqlen_q = 1;
      }
      if (!shape.features.paged && up_to(2) == 1)
        shape = (up_to(2) == 1 ? for_training : backward_of)(shape);
      if (shape.wants_d_bias && up_to(2) == 1) shape = with_shared_bias(shape);
      for (const Launch& launch : make_plan(shape, gpu).launches) {
        ASSERT_TRUE(reached.contains(launch.kernel.name())) << launch.kernel.name();
      }
    }
  }
}

TEST_F(RandomPlans, HaveOnlyFp8KernelsThatPrecompilingReaches) {
  const std::vector<std::string> features{"fp8_kv",
                                          "fp8_kv+paged",
                                          "fp8_kv+paged+varlen+window",
                                          "fp8_kv+varlen+sinks",
                                          "fp8_kv+mask",
                                          "fp8_kv+paged+batch_invariant"};
  for (const auto& [name, dtype] :
       {std::pair{"H100", DType::bf16}, {"H100", DType::e4m3}, {"A100", DType::e4m3}}) {
    const runtime::Gpu& gpu = known_gpu(name);
    std::set<std::string> reached;
    for (const KernelSpec& kernel : reachable_kernels(gpu, {.dtype = dtype, .features = features}))
      reached.insert(kernel.name());
    for (int trial = 0; trial < 3000; ++trial) {
      ProblemShape shape = with_features(random_shape(), features[up_to(6) - 1]);
      if (dtype == DType::e4m3) {
        shape.features.fp8 = device::Fp8::qkv;
        shape.dtype = up_to(2) == 1 ? DType::fp16 : DType::bf16;
      }
      if (up_to(2) == 1) shape.dim_v = std::int64_t{16} * up_to(static_cast<int>(shape.dim / 16));
      shape.has_aligned_pages = up_to(2) == 1;
      for (const Launch& launch : make_plan(shape, gpu).launches) {
        ASSERT_TRUE(reached.contains(launch.kernel.name())) << launch.kernel.name();
        ASSERT_LE(launch.kernel.shared_bytes, gpu.shared_bytes_per_cta);
      }
    }
  }
}

}  // namespace
}  // namespace tileattn::cuda
