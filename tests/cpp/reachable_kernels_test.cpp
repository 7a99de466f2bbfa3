#include "cuda/tools/reachable_kernels.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "cuda/plan.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "cuda/tools/typical_shapes.hpp"

namespace tileattn::cuda {
namespace {

bool reaches(std::string_view gpu, const PrecompileOptions& options, std::string_view name_part) {
  return std::ranges::any_of(reachable_kernels(known_gpu(gpu), options), [&](const auto& source) {
    return source.name().find(name_part) != std::string::npos;
  });
}

TEST(ReachableKernels, HaveTheWidestTileWhereItFits) {
  for (const char* gpu : {"sm_80", "sm_90a", "sm_100"}) EXPECT_TRUE(reaches(gpu, {}, "16_512_"));
  for (const char* gpu : {"sm_86", "sm_89", "sm_120"}) EXPECT_FALSE(reaches(gpu, {}, "16_512_"));
}

TEST(ReachableKernels, HaveEveryWidthOfValues) {
  for (const char* name :
       {"forward_BF16", "forward_narrow_BF16", "forward_slim_BF16", "forward_narrow_slim_BF16"}) {
    EXPECT_TRUE(reaches("sm_80", {.head_dims = {192}}, name)) << name;
  }
}

TEST(ReachableKernels, HaveTheMergesOfTheDtype) {
  EXPECT_TRUE(reaches("sm_80", {}, "merge_fp32"));
  EXPECT_TRUE(reaches("sm_80", {.dtype = DType::bf16}, "merge_bf16"));
  EXPECT_FALSE(reaches("sm_80", {.dtype = DType::bf16}, "merge_fp16"));
}

TEST(ReachableKernels, HaveTheConfigThatReplacesTheDefault) {
  const ProblemClass kind{DType::bf16, 128, false, LengthClass::lengthy};
  const Plan replacement = make_plan(with_features(typical_shape(kind), "bias"), known_gpu("H100"));
  ASSERT_NE(replacement.config, make_plan(typical_shape(kind), known_gpu("H100")).config);

  const PrecompileOptions options{.head_dims = {128}, .features = {"bias"}};
  EXPECT_TRUE(reaches("H100", options, replacement.launches.front().kernel.name()));
}

TEST(ReachableKernels, HaveThoseOfACacheOnRequest) {
  EXPECT_FALSE(reaches("H100", {.head_dims = {128}}, "paged"));
  const PrecompileOptions options{.head_dims = {128},
                                  .features = {"paged", "paged+batch_invariant"}};
  for (const char* name :
       {"decode_causal_ranged_paged_bf16_128_8_4", "decode_causal_ranged_paged_bf16_128_16_4",
        "decode_causal_ranged_paged_invariant_bf16_128_16_4", "combine_ranged_bf16",
        "hopper_forward_causal_window_ranged_paged", "ampere_forward_causal_ranged_paged"}) {
    EXPECT_TRUE(reaches("H100", options, name)) << name;
  }
}

TEST(ReachableKernels, HaveThoseForFewQueries) {
  const PrecompileOptions options{
      .head_dims = {128}, .causal = false, .features = {"key_mask", "batch_invariant"}};
  for (const char* name : {"decode_causal_ranged_invariant_bf16_128_16_16",
                           "decode_causal_ranged_mask_bf16_128_16_8", "combine_ranged_invariant"}) {
    EXPECT_TRUE(reaches("sm_80", options, name)) << name;
  }
}

TEST(ReachableKernels, HaveThoseForShortSequences) {
  const PrecompileOptions options{.head_dims = {128}, .features = {"bias"}, .backward = true};
  for (const char* gpu : {"H100", "RTX 4090"}) {
    for (const char* name : {"narrow_bf16_128_16", "narrow_anyscale_fp16_128_32",
                             "narrow_bias_bf16_128_48", "narrow_bias_saving_bf16_128_64"}) {
      EXPECT_TRUE(reaches(gpu, options, std::string("short_forward_causal_") + name)) << name;
    }
    for (const char* name :
         {"short_backward_causal_narrow_fp16_128_16",
          "short_backward_causal_narrow_bias_bf16_128_32_1", "sum_partials_bf16"}) {
      EXPECT_TRUE(reaches(gpu, options, name)) << name;
    }
  }
}

TEST(ReachableKernels, HaveTheBackwardPassOnlyOnRequest) {
  PrecompileOptions options{.features = {"bias+sinks+key_range+dropout"}};
  EXPECT_FALSE(reaches("sm_86", options, "backward"));
  options.backward = true;
  for (const char* name : {"prepare_backward", "backward_keys_ranged_bias_dropout",
                           "backward_queries_causal", "forward_ranged_bias_sinks_dropout_saving",
                           "finish_key_gradients_ranged", "sink_gradient", "bias_gradient"}) {
    EXPECT_TRUE(reaches("sm_86", options, name)) << name;
  }
}

TEST(ReachableKernels, HaveTheWidestBackwardPassWhereTheForwardFits) {
  for (const char* gpu : {"sm_80", "sm_87", "sm_90a", "sm_100"}) {
    const PrecompileOptions options{.head_dims = {512}, .features = {"bias"}, .backward = true};
    EXPECT_TRUE(reaches(gpu, options, "backward_keys_bias_bf16_512")) << gpu;
  }
}

TEST(ReachableKernels, HaveTwoSidedWindowsWithoutCausality) {
  const PrecompileOptions options{.head_dims = {64}, .causal = false, .features = {"window"}};
  EXPECT_TRUE(reaches("sm_80", options, "forward_window_BF16"));
  EXPECT_TRUE(reaches("sm_80", options, "forward_causal_window_BF16"));
  EXPECT_FALSE(reaches("sm_80", options, "forward_causal_BF16"));
}

}  // namespace
}  // namespace tileattn::cuda
