#include "cuda/tools/resized_calls.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "cuda/plan.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "cuda/tools/typical_shapes.hpp"

namespace tileattn::cuda {
namespace {

struct Layer {
  const char* gpu;
  int heads, kv_heads, dim;
  const char* features;
  bool is_backward = false;
};

ProblemShape example_of(const Layer& layer) {
  ProblemShape shape = with_features({.seq_q = 1,
                                      .seq_k = 16,
                                      .heads = layer.heads,
                                      .kv_heads = layer.kv_heads,
                                      .dim = layer.dim,
                                      .dim_v = std::min(layer.dim, 512),
                                      .features = {.causal = true}},
                                     layer.features);
  shape.is_latent = shape.dim > shape.dim_v;
  if (shape.lookback) shape.lookback = 1023;
  return layer.is_backward ? backward_of(shape) : shape;
}

ProblemShape with_random_sizes(ProblemShape shape, std::mt19937& random) {
  const auto up_to = [&](double largest) {
    return static_cast<std::int64_t>(std::pow(largest, std::uniform_real_distribution()(random)));
  };
  shape.batch = up_to(2000);
  shape.seq_q = shape.packed() ? shape.batch - 1 + up_to(50'000) : up_to(20'000);
  shape.seq_k = up_to(500'000);
  if (shape.features.paged) shape.max_seqlen_q = shape.longest_in_paged_batch();
  return shape;
}

TEST(ResizedCalls, HaveTheKernelsOfRandomSizes) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must repeat
  for (const Layer& layer : {Layer{"H100", 32, 8, 128, "paged+varlen"},
                             {"H100", 32, 8, 128, "paged+varlen+fp8_kv"},
                             {"H100", 28, 4, 128, "paged+varlen+batch_invariant"},
                             {"H100", 64, 8, 64, "paged+varlen+window+sinks"},
                             {"H100", 16, 1, 576, "paged+varlen"},
                             {"H100", 8, 4, 256, "paged+softcap"},
                             {"H100", 12, 12, 64, "varlen"},
                             {"H100", 12, 12, 64, "alibi", true},
                             {"A100", 32, 8, 128, "paged+varlen"}}) {
    const runtime::Gpu gpu = known_gpu(layer.gpu);
    const ProblemShape example = example_of(layer);
    const auto kernels = kernels_at_any_size({example, make_plan(example, gpu), gpu, {}});
    EXPECT_LE(kernels.size(), 30) << layer.features;
    for (int trial = 0; trial < 3000; ++trial) {
      const ProblemShape shape = with_random_sizes(example, random);
      for (const Launch& launch : plan(shape, gpu, {})->launches) {
        ASSERT_EQ(std::ranges::count(kernels, launch.kernel), 1)
            << launch.kernel.name() << " for " << shape.batch << ", " << shape.seq_q << ", "
            << shape.seq_k;
      }
    }
  }
}

}  // namespace
}  // namespace tileattn::cuda
