#include "kernels.hpp"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "cuda/backward/backward.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/forward/forward_kernel.hpp"
#include "cuda/merge.hpp"
#include "cuda/offline/features.hpp"
#include "cuda/packing.hpp"
#include "cuda/serving/append.hpp"
#include "cuda/serving/decode_kernels.hpp"
#include "cuda/serving/paged.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "cuda/variant.hpp"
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

/// One of each family that the GPU has for the class; the one that calls get is last.
std::vector<Config> defaults_for(const cuda::ProblemClass& problem, const runtime::Gpu& gpu) {
  std::vector<Config> configs{cuda::default_ampere_config(problem, gpu)};
  if (cuda::best_family_for(gpu, problem.d_head) == Family::hopper) {
    configs.emplace_back(cuda::default_hopper_config(problem));
  }
  return configs;
}

GatedKernel kernel_of(const runtime::Gpu& gpu, const Config& config, device::Variant variant) {
  return {.gpu = gpu,
          .config = config.str(),
          .source = cuda::forward_source(config, variant),
          .shared_bytes = cuda::footprint_of(config).shared_bytes};
}

/// With the config that the call gets where nothing is tuned, and a budget of its own.
GatedKernel kernel_of(const runtime::Gpu& gpu, const FeatureSample& sample) {
  const cuda::ProblemClass kind{DType::bf16, sample.dim, sample.causal, cuda::LengthClass::lengthy};
  Problem problem = cuda::sample_of(kind);
  problem.dim_v = sample.dim_v;
  if (!sample.features.empty()) problem = cuda::with_features(problem, sample.features);
  if (sample.saves) problem = cuda::for_training(problem);
  const Config config = cuda::config_for(problem, {defaults_for(kind, gpu).back(), "the gate"});
  const device::Variant variant = cuda::variant_for(problem, config);
  GatedKernel kernel = kernel_of(gpu, config, variant);
  std::string words = cuda::words_of(variant);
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
    for (const Config& config : defaults_for(kind, gpu)) {
      const bool may_not_fit = kind.d_head == device::kLargestHeadDim;
      if (may_not_fit && cuda::broken_rule_on(gpu, config) != nullptr) continue;
      if (std::ranges::count(kernels, config.str(), &GatedKernel::config) > 0) continue;
      kernels.push_back(kernel_of(gpu, config, {.causal = kind.causal}));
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

void add_backward_kernels_of(std::vector<GatedKernel>& kernels, const Problem& problem,
                             Family family, const char* architecture) {
  const runtime::Gpu& gpu = cuda::known_gpu(architecture);
  for (const cuda::BackwardKernel& kernel : cuda::backward_kernels(problem, family, gpu)) {
    const runtime::KernelSource source = kernel.source();
    if (std::ranges::count(kernels, source.name, &GatedKernel::config) > 0) continue;
    kernels.push_back({gpu, source.name, source, kernel.shared_bytes});
  }
}

/// Each width in both families, and all the features in two calls.
void add_backward_kernels(std::vector<GatedKernel>& kernels) {
  using enum cuda::LengthClass;
  const auto sample = [](int dim, cuda::LengthClass lengths) {
    return cuda::sample_of({DType::bf16, dim, true, lengths});
  };
  for (std::size_t turn = 0; const int dim : {32, 64, 96, 128, 192, 256}) {
    add_backward_kernels_of(kernels, sample(dim, lengthy), Family::hopper, "sm_90a");
    add_backward_kernels_of(kernels, sample(dim, lengthy), Family::ampere, kArchitectures[turn++]);
  }
  add_backward_kernels_of(kernels, sample(64, brief), Family::hopper, "sm_90a");
  add_backward_kernels_of(kernels, sample(512, lengthy), Family::ampere, "sm_80");
  for (const char* features : {"varlen+window+softcap+alibi+sinks", "bias+key_mask+dropout"}) {
    const Problem problem = cuda::with_features(sample(128, lengthy), features);
    add_backward_kernels_of(kernels, problem, Family::hopper, "sm_90a");
    add_backward_kernels_of(kernels, problem, Family::ampere, "sm_89");
  }
}

void add_decode_kernels(std::vector<GatedKernel>& kernels) {
  for (std::size_t turn = 0; const int dim : {32, 64, 96, 128, 192, 256}) {
    const Problem problem = cuda::with_features(cuda::sample_of({DType::bf16, dim, true}), "paged");
    const runtime::Gpu& gpu = cuda::known_gpu(kArchitectures[turn++]);
    for (const runtime::KernelSource& source : cuda::decode_sources(problem)) {
      const bool is_in_sample = source.name.ends_with(dim == 128 ? "_4" : "_16_4") ||
                                (dim == 128 && source.name.ends_with("bf16"));
      if (is_in_sample) kernels.push_back({.gpu = gpu, .config = source.name, .source = source});
    }
  }
  const Problem dense = cuda::sample_of({DType::bf16, 128, true});
  for (const Problem& problem : {dense, cuda::with_features(dense, "key_mask")}) {
    for (const runtime::KernelSource& source : cuda::decode_sources(problem)) {
      if (!source.name.ends_with("_4")) continue;
      kernels.push_back(
          {.gpu = cuda::known_gpu("sm_90a"), .config = source.name, .source = source});
    }
  }
}

void add_kernels_for_any_gpu(std::vector<GatedKernel>& kernels,
                             const std::vector<runtime::KernelSource>& sources) {
  for (std::size_t turn = 0; const runtime::KernelSource& source : sources) {
    const runtime::Gpu& gpu = cuda::known_gpu(kArchitectures[turn++ % kArchitectures.size()]);
    kernels.push_back({.gpu = gpu, .config = source.name, .source = source});
  }
}

}  // namespace

std::vector<GatedKernel> default_kernels() {
  std::vector<GatedKernel> kernels;
  add_feature_kernels(kernels);
  add_plain_kernels(kernels);
  add_backward_kernels(kernels);
  add_decode_kernels(kernels);
  add_kernels_for_any_gpu(kernels, cuda::merge_sources());
  add_kernels_for_any_gpu(kernels, cuda::append_sources());
  const Problem paged = cuda::with_features(cuda::sample_of({DType::bf16, 128}), "paged+varlen");
  add_kernels_for_any_gpu(kernels, {cuda::counting_source(), cuda::spoiling_source(paged)});
  return kernels;
}

}  // namespace tileattn::compile_gate
