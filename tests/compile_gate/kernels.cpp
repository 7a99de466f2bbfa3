#include "kernels.hpp"

#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>
#include <utility>

#include "cuda/backend.hpp"
#include "cuda/families.hpp"
#include "cuda/plan.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "cuda/tools/typical_shapes.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn::compile_gate {
namespace {

constexpr std::array kArchitectures = {"sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"};

/// A long bf16 call.
struct FeatureSample {
  std::string_view features;
  bool causal = false;
  int dim = 128;
  int dim_v = 128;
  bool saves = false;
};

constexpr std::array<FeatureSample, 12> kFeatureSamples = {{
    {.features = "varlen", .causal = true},
    {.features = "window", .causal = true},
    {.features = "softcap+alibi+sinks", .causal = true},
    {.features = "bias"},
    {.features = "mask"},
    {.features = "key_mask"},
    {.features = "", .causal = true, .dim = 192},
    {.features = "", .causal = true, .dim_v = 80},
    {.features = "paged+varlen", .causal = true},
    {.features = "", .causal = true, .saves = true},
    {.features = "", .causal = true, .dim = 64, .dim_v = 64, .saves = true},
    {.features = "", .dim = 256, .dim_v = 256, .saves = true},
}};

/// Its budget is that of its name, or of a forward kernel's config.
GatedKernel gated(const runtime::Gpu& gpu, const cuda::KernelSpec& kernel) {
  return {gpu, kernel.config ? kernel.config->str() : kernel.name(), kernel.source(),
          kernel.shared_bytes};
}

cuda::KernelSpec forward_kernel(const cuda::Plan& plan) {
  return std::ranges::find_if(
             plan.launches,
             [](const cuda::Launch& launch) { return launch.kernel.config.has_value(); })
      ->kernel;
}

/// With the config that the call gets where nothing is tuned, and a budget of its own.
GatedKernel kernel_of(const runtime::Gpu& gpu, const FeatureSample& sample) {
  auto shape =
      cuda::typical_shape({DType::bf16, sample.dim, sample.causal, cuda::LengthClass::lengthy});
  shape.dim_v = sample.dim_v;
  if (!sample.features.empty()) shape = cuda::with_features(shape, sample.features);
  if (sample.saves) shape = cuda::for_training(shape);
  const cuda::KernelSpec spec = forward_kernel(cuda::make_plan(shape, gpu));
  GatedKernel kernel = gated(gpu, spec);
  std::string words = cuda::words_of(spec.variant);
  words.pop_back();
  kernel.config += concat(" as ", words);
  return kernel;
}

/// Each config once: causal, which has the most code, unless only other calls get it.
std::vector<GatedKernel> plain_kernels(const runtime::Gpu& gpu, DType dtype) {
  std::vector<cuda::ProblemClass> kinds = cuda::all_problem_classes();
  std::erase_if(kinds, [&](const cuda::ProblemClass& kind) { return kind.dtype != dtype; });
  std::ranges::stable_partition(kinds, &cuda::ProblemClass::causal);
  std::vector<GatedKernel> kernels;
  for (const cuda::ProblemClass& kind : kinds) {
    const cuda::ProblemShape shape = cuda::typical_shape(kind);
    for (const cuda::TiledFamily* family : cuda::tiled_families()) {
      if (family->obstacle(shape, gpu) != nullptr) continue;
      const GatedKernel kernel =
          gated(gpu, forward_kernel(cuda::make_plan(shape, gpu, {family->name()})));
      const bool may_not_fit = kind.d_head > 256;
      if (may_not_fit && kernel.shared_bytes > gpu.shared_bytes_per_cta) continue;
      if (std::ranges::count(kernels, kernel.config, &GatedKernel::config) == 0)
        kernels.push_back(kernel);
    }
  }
  return kernels;
}

/// The dtypes give the same code but for its mnemonics, so the architectures take turns at them. An
/// architecture also gets a config in the other dtype if it would else be compiled nowhere.
void add_plain_kernels(std::vector<GatedKernel>& kernels) {
  constexpr std::array kDtypes = {DType::bf16, DType::fp16};
  for (const bool fills_gaps : {false, true}) {
    for (std::size_t turn = fills_gaps ? 1 : 0; const char* name : kArchitectures) {
      for (GatedKernel& kernel : plain_kernels(cuda::known_gpu(name), kDtypes[turn++ % 2])) {
        if (!fills_gaps || std::ranges::count(kernels, kernel.config, &GatedKernel::config) == 0) {
          kernels.push_back(std::move(kernel));
        }
      }
    }
  }
}

void add_feature_kernels(std::vector<GatedKernel>& kernels) {
  for (std::size_t turn = 0; const FeatureSample& sample : kFeatureSamples) {
    kernels.push_back(kernel_of(cuda::known_gpu("sm_90a"), sample));
    kernels.push_back(kernel_of(cuda::known_gpu(turn++ % 2 == 0 ? "sm_80" : "sm_89"), sample));
  }
}

/// Those of the plan that are new, less any forward kernel.
void add_planned(std::vector<GatedKernel>& kernels, const cuda::ProblemShape& shape,
                 const char* architecture, const KernelChoice& choice = {}) {
  const runtime::Gpu& gpu = cuda::known_gpu(architecture);
  for (const cuda::Launch& launch : cuda::make_plan(shape, gpu, {choice}).launches) {
    const bool is_new =
        std::ranges::count(kernels, launch.kernel.name(), &GatedKernel::config) == 0;
    if (is_new && !launch.kernel.config) kernels.push_back(gated(gpu, launch.kernel));
  }
}

/// Those of the plan that are new, each with a budget of its own.
void add_whole_plan(std::vector<GatedKernel>& kernels, const cuda::ProblemShape& shape,
                    const char* architecture) {
  const runtime::Gpu& gpu = cuda::known_gpu(architecture);
  for (const cuda::Launch& launch : cuda::make_plan(shape, gpu).launches) {
    const cuda::KernelSpec& spec = launch.kernel;
    if (std::ranges::count(kernels, spec.name(), &GatedKernel::config) == 0)
      kernels.push_back({gpu, spec.name(), spec.source(), spec.shared_bytes});
  }
}

/// Each width in both families, and all the features in two calls.
void add_backward_kernels(std::vector<GatedKernel>& kernels) {
  using enum cuda::LengthClass;
  const auto sample = [](int dim, cuda::LengthClass lengths) {
    return cuda::backward_of(cuda::typical_shape({DType::bf16, dim, true, lengths}));
  };
  for (std::size_t turn = 0; const int dim : {32, 64, 96, 128, 192, 256}) {
    add_planned(kernels, sample(dim, lengthy), "sm_90a", Family::hopper);
    add_planned(kernels, sample(dim, lengthy), kArchitectures[turn++], Family::ampere);
  }
  add_planned(kernels, sample(64, brief), "sm_90a", Family::hopper);
  add_planned(kernels, sample(512, lengthy), "sm_80", Family::ampere);
  for (const char* features : {"varlen+window+softcap+alibi+sinks", "bias+key_mask+dropout"}) {
    const auto problem = cuda::backward_of(cuda::with_features(sample(128, lengthy), features));
    add_planned(kernels, problem, "sm_90a", Family::hopper);
    add_planned(kernels, problem, "sm_89", Family::ampere);
  }
}

/// With and without batch invariance, for 8 queries of a group of 4 heads and, at 128, for one too.
/// A small batch-invariant batch has loader warps, and a large one has none.
void add_decode_kernels(std::vector<GatedKernel>& kernels) {
  const auto add = [&](int dim, std::string_view features, const char* architecture) {
    auto shape = cuda::typical_shape({DType::bf16, dim, true, cuda::LengthClass::lengthy});
    if (!features.empty()) shape = cuda::with_features(shape, features);
    shape.heads = 4;
    for (const bool is_invariant : {false, true}) {
      for (const int queries : {8, dim == 128 ? 1 : 8}) {
        shape.features.invariant = is_invariant;
        shape.seq_q = queries;
        add_planned(kernels, shape, architecture);
      }
    }
    shape.batch = 1024;
    shape.seq_q = 1;
    add_planned(kernels, shape, architecture);
  };
  for (std::size_t turn = 0; const int dim : {32, 64, 96, 128, 192, 256})
    add(dim, "paged", kArchitectures[turn++]);
  for (const char* features : {"", "key_mask"}) add(128, features, "sm_90a");
}

/// Each width and each block of keys, and then the features on the narrowest and the widest head.
void add_short_kernels(std::vector<GatedKernel>& kernels) {
  const auto sample = [](int dim, int keys) {
    auto shape = cuda::typical_shape({DType::bf16, dim});
    shape.is_typical = false;
    shape.seq_q = 16;
    shape.seq_k = keys;
    return shape;
  };
  for (std::size_t turn = 0; const int dim : {32, 64, 96, 128}) {
    add_planned(kernels, sample(dim, 80 - dim / 2), "sm_90a");
    add_planned(kernels, cuda::for_training(sample(dim, dim / 2)), kArchitectures[turn++]);
    add_planned(kernels, cuda::backward_of(sample(dim, 80 - dim / 2)), "sm_90a");
    add_planned(kernels, cuda::backward_of(sample(dim, dim / 2)),
                dim < 128 ? kArchitectures[turn % 3] : "sm_80");
  }
  add_planned(kernels, cuda::with_features(sample(32, 49), "bias"), "sm_90a");
  for (const char* bias : {"bias", "fp32_bias"}) {
    auto windows = cuda::backward_of(cuda::with_features(sample(32, 49), bias));
    windows.batch = 4096;
    windows.batch_shares_bias = windows.d_bias_sums[0] = true;
    add_planned(kernels, windows, "sm_90a");
  }
  const char* features = "window+key_range+softcap+alibi+sinks+fp32_bias+mask+dropout";
  add_planned(kernels, cuda::with_features(sample(128, 64), features), "sm_100");
  add_planned(kernels, cuda::backward_of(cuda::with_features(sample(64, 48), features)), "sm_120");
}

/// A chunk of a GQA group on a long context, which is folded and split.
void add_folded_kernels(std::vector<GatedKernel>& kernels) {
  const runtime::Gpu& gpu = cuda::known_gpu("sm_90a");
  for (const auto& [dim, features, saves] : {std::tuple(64, "varlen", false),
                                             {128, "paged", false},
                                             {256, "softcap+sinks", false},
                                             {128, "mask", false},
                                             {256, "key_mask", false},
                                             {64, "bias+dropout", true},
                                             {128, "varlen", true}}) {
    auto shape = cuda::with_features(
        cuda::typical_shape({DType::bf16, dim, true, cuda::LengthClass::lengthy}), features);
    shape.is_typical = false;
    shape.heads = 8;
    shape.seq_q = 128;
    if (saves) shape = cuda::for_training(shape);
    const cuda::Plan plan = cuda::make_plan(shape, gpu);
    for (const cuda::KernelSpec& spec : cuda::family_named(Family::hopper).alternatives(plan, gpu))
      kernels.push_back({gpu, spec.name(), spec.source(), spec.shared_bytes});
    add_planned(kernels, shape, "sm_90a");
  }
}

/// The kernels of calls with many heads: on pages of one token, and the backward of wide heads.
void add_large_call_kernels(std::vector<GatedKernel>& kernels) {
  const runtime::Gpu& gpu = cuda::known_gpu("sm_90a");
  auto shape = cuda::typical_shape({DType::bf16, 128, true, cuda::LengthClass::lengthy});
  shape.heads = shape.kv_heads = 64;
  auto paged = cuda::with_features(shape, "paged");
  paged.has_aligned_pages = false;
  const cuda::KernelSpec spec = forward_kernel(cuda::make_plan(paged, gpu));
  kernels.push_back({gpu, spec.name(), spec.source(), spec.shared_bytes});
  add_planned(kernels, cuda::backward_of(shape), "sm_90a");
  shape.dim = 192;
  add_planned(kernels, cuda::backward_of(shape), "sm_90a");
}

/// The FP8 forward at each width, and each way in which a kernel widens e4m3.
void add_fp8_kernels(std::vector<GatedKernel>& kernels) {
  const auto add = [&](const cuda::ProblemShape& shape, const char* architecture) {
    add_whole_plan(kernels, shape, architecture);
  };
  const auto sample = [](DType dtype, int dim) {
    return cuda::typical_shape({dtype, dim, true, cuda::LengthClass::lengthy});
  };
  for (const int dim : {64, 128, 192, 256}) add(sample(DType::e4m3, dim), "sm_90a");
  add(cuda::with_features(sample(DType::e4m3, 128), "paged+varlen"), "sm_90a");
  add(sample(DType::e4m3, 96), "sm_80");
  auto cache = cuda::with_features(sample(DType::bf16, 128), "paged+fp8_kv");
  cache.heads = 4;
  for (const int queries : {1, 8, 100, 1000}) {
    cache.seq_q = queries;
    add(cache, "sm_90a");
  }
  cache.seq_q = 1;
  cache.dtype = DType::fp16;
  add(cache, "sm_80");
}

/// Each way in which the Hopper kernels for wide heads get their keys, and the sparse family.
void add_wide_kernels(std::vector<GatedKernel>& kernels) {
  const auto sample = [](int dim, std::string_view features) {
    auto shape = cuda::with_features(
        cuda::typical_shape({DType::bf16, dim, true, cuda::LengthClass::lengthy}), features);
    shape.heads = 64;
    shape.is_latent = dim == 576;
    return shape;
  };
  auto scattered = sample(576, "paged+varlen");
  scattered.has_aligned_pages = false;
  for (const auto& shape : {sample(576, "paged"), sample(576, "paged+fp8_kv"), scattered,
                            sample(576, "key_indices"), sample(512, "paged+batch_invariant"),
                            cuda::for_training(sample(512, "varlen+window+softcap"))})
    add_whole_plan(kernels, shape, "sm_90a");
  add_planned(kernels, cuda::backward_of(sample(512, "window")), "sm_90a");
  add_planned(kernels, sample(128, "key_indices+paged"), "sm_90a");
  add_planned(kernels, sample(576, "key_indices+alibi"), "sm_80");
}

/// A mask of documents and a learned table in both directions, and the mask in the other forwards.
void add_function_kernels(std::vector<GatedKernel>& kernels) {
  const Captured document(ConstView::contiguous(nullptr, DType::int32, {1}));
  const Captured table(ConstView::contiguous(nullptr, DType::fp32, {1, 1}));
  const Function mask = [&](const auto& /*b*/, const auto& /*h*/, const auto& p, const auto& j) {
    return (document(p) == document(j)) & (j <= p);
  };
  const Function score = [&](const auto& x, const auto& /*b*/, const auto& h, const auto& p,
                             const auto& j) { return x + table(h, p - j); };
  auto shape = cuda::typical_shape({DType::bf16, 128, false, cuda::LengthClass::lengthy});
  shape.features.score_mod = shape.features.scales_first = shape.features.mask_mod = true;
  shape.programs = {score.body()->program, mask.body()->program};
  add_whole_plan(kernels, shape, "sm_90a");
  shape = cuda::backward_of(shape);
  shape.captured_entries = 1;
  add_planned(kernels, shape, "sm_90a");

  const auto masked = [&](int dim, std::string_view features) {
    auto call = cuda::with_features(
        cuda::typical_shape({DType::bf16, dim, true, cuda::LengthClass::lengthy}), features);
    call.features.mask_mod = true;
    call.programs.mask = mask.body()->program;
    return call;
  };
  add_whole_plan(kernels, masked(128, "paged+varlen"), "sm_90a");
  add_whole_plan(kernels, masked(512, "batch_invariant"), "sm_90a");
  add_whole_plan(kernels, masked(128, "paged+fp8_kv"), "sm_80");
}

void add_small_kernels(std::vector<GatedKernel>& kernels) {
  std::size_t turn = 0;
  const auto add = [&](const cuda::KernelSpec& kernel) {
    kernels.push_back(
        gated(cuda::known_gpu(kArchitectures[turn++ % kArchitectures.size()]), kernel));
  };
  for (const DType dtype : {DType::fp16, DType::bf16, DType::fp32}) {
    for (const bool is_vectorised : {true, false}) add(cuda::merge_kernel(dtype, is_vectorised));
    if (dtype == DType::fp32) continue;
    for (const bool quantises : {false, true}) add(cuda::append_kernel(dtype, quantises));
  }
  // Heads this wide are not decoded, so the plan has the kernels that count and that spoil.
  auto wide = cuda::with_features(cuda::typical_shape({DType::bf16, 512}), "paged+varlen");
  wide.batch = 1000;
  add_planned(kernels, wide, "sm_80");
}

}  // namespace

std::vector<GatedKernel> default_kernels() {
  std::vector<GatedKernel> kernels;
  add_feature_kernels(kernels);
  add_plain_kernels(kernels);
  add_backward_kernels(kernels);
  add_decode_kernels(kernels);
  add_short_kernels(kernels);
  add_folded_kernels(kernels);
  add_large_call_kernels(kernels);
  add_fp8_kernels(kernels);
  add_wide_kernels(kernels);
  add_function_kernels(kernels);
  add_small_kernels(kernels);
  return kernels;
}

}  // namespace tileattn::compile_gate
