#include "cuda/reachable_kernels.hpp"

#include <algorithm>

#include "core/describe.hpp"
#include "core/text.hpp"
#include "cuda/families.hpp"
#include "cuda/selection.hpp"
#include "device/shared/head_dims.hpp"
#include "device/shared/types.hpp"

namespace tileattn::cuda {
namespace {

/// The head dims of the filter that get this tile width, padded.
std::vector<int> head_dims_within(int d_head, const PrecompileOptions& filters) {
  if (filters.head_dims.empty()) return {d_head};
  std::vector<int> dims;
  for (const int dim : filters.head_dims) {
    if (device::native_head_dim(dim) != d_head) continue;
    dims.push_back(device::round_up(dim, device::kHeadDimStep));
  }
  return dims;
}

bool passes(const ProblemClass& kind, const PrecompileOptions& filters) {
  return filters.dtype.value_or(kind.dtype) == kind.dtype &&
         filters.causal.value_or(kind.causal) == kind.causal &&
         !head_dims_within(kind.d_head, filters).empty();
}

/// One problem for each way in which calls of a class may need different kernels of one config.
std::vector<Problem> samples_of(const ProblemClass& kind, const PrecompileOptions& filters) {
  std::vector<Problem> samples;
  for (const int dim : head_dims_within(kind.d_head, filters)) {
    for (const int dim_v : {dim, device::kHeadDimStep}) {
      for (const double scale : {1.0, -1.0}) {
        Problem& sample = samples.emplace_back();
        sample.dtype = kind.dtype;
        sample.causal = kind.causal;
        sample.dim = dim;
        sample.dim_v = dim_v;
        sample.scale = scale;
      }
    }
  }
  return samples;
}

/// The default too, because the process that runs may lack this one's table and variables.
std::vector<Config> selectable_configs(const ProblemClass& kind, const runtime::Card& card) {
  std::vector<Config> configs{default_ampere_config(kind, card),
                              tuned_or_default(kind, card).config};
  if (best_family_for(card, kind.d_head) == Family::hopper)
    configs.emplace_back(default_hopper_config(kind));
  try {
    configs.emplace_back(select(kind, card).config);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): TILEATTN_CONFIG is for other calls
  }
  return configs;
}

void check_filters(const PrecompileOptions& filters) {
  if (filters.dtype == DType::fp32) refuse("dtype is fp32, but GPU kernels take fp16 or bf16");
  for (const int dim : filters.head_dims) {
    if (device::native_head_dim(dim) == 0) {
      refuse("a head dim is ", dim, ", but GPU kernels take 1 to ", device::kLargestHeadDim);
    }
  }
}

void check_named(const Config& config, const std::vector<ProblemClass>& kinds,
                 const runtime::Card& card) {
  if (const char* rule = broken_rule_on(card, config)) {
    refuse("config ", config.str(), " cannot run on ", runtime::architecture_of(card.capability),
           ": ", rule);
  }
  if (std::ranges::none_of(kinds, [&](const auto& kind) { return fits(config, kind); })) {
    refuse("config ", config.str(), " is not for the dtype and head dims that were asked for");
  }
}

}  // namespace

std::vector<runtime::KernelSource> reachable_kernels(const runtime::Card& card,
                                                     const PrecompileOptions& filters) {
  check_filters(filters);
  std::vector<ProblemClass> kinds = all_problem_classes();
  std::erase_if(kinds, [&](const ProblemClass& kind) { return !passes(kind, filters); });
  for (const Config& config : filters.configs) check_named(config, kinds, card);

  std::vector<runtime::KernelSource> kernels;
  for (const ProblemClass& kind : kinds) {
    const auto configs = filters.configs.empty() ? selectable_configs(kind, card) : filters.configs;
    for (const Config& config : configs) {
      if (!fits(config, kind) || broken_rule_on(card, config) != nullptr) continue;
      for (const Problem& sample : samples_of(kind, filters)) {
        runtime::KernelSource source = source_for(sample, config);
        if (std::ranges::count(kernels, source.name, &runtime::KernelSource::name) == 0) {
          kernels.push_back(std::move(source));
        }
      }
    }
  }
  return kernels;
}

}  // namespace tileattn::cuda
