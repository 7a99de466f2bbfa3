#include "cuda/offline/reachable_kernels.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "core/describe.hpp"
#include "cuda/backward/backward.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/merge.hpp"
#include "cuda/offline/features.hpp"
#include "cuda/packing.hpp"
#include "cuda/serving/append.hpp"
#include "cuda/serving/decode.hpp"
#include "cuda/serving/decode_kernels.hpp"
#include "cuda/serving/paged.hpp"
#include "device/shared/types.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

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
         !head_dims_within(kind.d_head, filters).empty();
}

/// The plain problem of a class, and one for each combination of features.
std::vector<Problem> feature_samples(const ProblemClass& kind, const PrecompileOptions& filters) {
  std::vector<Problem> samples{sample_of(kind)};
  for (const std::string& combination : filters.features) {
    samples.push_back(with_features(sample_of(kind), combination));
    if (Problem by_key = samples.back(); by_key.bias) {
      by_key.bias.row_stride = 0;
      samples.push_back(by_key);
    }
  }
  std::erase_if(samples, [&](const Problem& sample) {
    const bool may_have_right_side = sample.causal && sample.lookback;  // which counts as causal
    return filters.causal.value_or(sample.causal) != sample.causal && !may_have_right_side;
  });
  return samples;
}

/// One problem for each way in which calls of a class may need different kernels.
std::vector<Problem> samples_of(const ProblemClass& kind, const PrecompileOptions& filters) {
  std::vector<Problem> samples;
  for (Problem sample : feature_samples(kind, filters)) {
    for (const int dim : head_dims_within(kind.d_head, filters)) {
      const std::array<std::pair<int, int>, 4> widths = {
          {{dim, dim},
           {dim, std::min(dim, device::kSlimValueColumns)},
           {dim, device::kHeadDimStep},
           {device::kHeadDimStep, dim}}};
      for (const auto& [of_keys, of_values] : widths) {
        for (const double scale : {1.0, -1.0}) {
          sample.dim = of_keys;
          sample.dim_v = of_values;
          sample.scale = scale;
          samples.push_back(sample);
        }
      }
    }
  }
  return samples;
}

/// The default too, because the process that runs may lack this one's table and variables.
std::vector<Selection> possible_selections(const ProblemClass& kind, const runtime::Gpu& gpu,
                                           const std::vector<Config>& named) {
  std::vector<Selection> selections;
  selections.reserve(named.size());
  for (const Config& config : named) selections.push_back(select(kind, gpu, config));
  if (!named.empty()) return selections;

  selections.push_back({default_ampere_config(kind, gpu), "the defaults"});
  if (best_family_for(gpu, kind.d_head) == Family::hopper) {
    selections.push_back({default_hopper_config(kind), "the defaults"});
  }
  selections.push_back(tuned_or_default(kind, gpu));
  try {
    selections.push_back(select(kind, gpu));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): TILEATTN_CONFIG is for other calls
  }
  return selections;
}

/// Also those of a call without queries, which still has gradients to zero.
std::vector<BackwardKernel> backward_kernels_like(Problem sample, Family family,
                                                  const runtime::Gpu& gpu) {
  std::vector<BackwardKernel> kernels = backward_kernels(sample, family, gpu);
  sample.seq_q = 0;
  std::ranges::copy(backward_kernels(sample, family, gpu), std::back_inserter(kernels));
  return kernels;
}

/// What calls like these get if they have few queries.
void add_dense_decodes(std::vector<runtime::KernelSource>& kernels, std::vector<Problem> samples) {
  for (Problem& sample : samples) {
    sample.seq_q = 1;
    if (sample.paged() || !suits_decode(sample)) continue;
    for (runtime::KernelSource& source : decode_sources(sample)) {
      add_once(kernels, std::move(source));
    }
  }
}

void check_filters(const PrecompileOptions& filters, const runtime::Gpu& gpu) {
  if (filters.dtype == DType::fp32) refuse("dtype is fp32, but GPU kernels take fp16 or bf16");
  for (const int dim : filters.head_dims) {
    if (device::native_head_dim(dim) == 0) {
      refuse("a head dim is ", dim, ", but GPU kernels take 1 to ", device::kLargestHeadDim);
    }
    const ProblemClass kind{.d_head = device::native_head_dim(dim)};
    require_runnable(default_ampere_config(kind, gpu), gpu);
  }
}

void check_named(const Config& config, const std::vector<ProblemClass>& kinds,
                 const runtime::Gpu& gpu) {
  require_runnable(config, gpu);
  if (std::ranges::none_of(kinds, [&](const auto& kind) { return fits(config, kind); })) {
    refuse("config ", config.str(), " is not for the dtype and head dims that were asked for");
  }
}

}  // namespace

std::vector<runtime::KernelSource> reachable_kernels(const runtime::Gpu& gpu,
                                                     const PrecompileOptions& filters) {
  check_filters(filters, gpu);
  std::vector<ProblemClass> kinds = all_problem_classes();
  std::erase_if(kinds, [&](const ProblemClass& kind) { return !passes(kind, filters); });
  for (const Config& config : filters.configs) check_named(config, kinds, gpu);

  std::vector<runtime::KernelSource> kernels;
  if (filters.configs.empty()) {
    kernels = merge_sources(filters.dtype);
    std::ranges::move(append_sources(filters.dtype), std::back_inserter(kernels));
  }
  const auto add = [&](runtime::KernelSource source) { add_once(kernels, std::move(source)); };
  for (const ProblemClass& kind : kinds) {
    const std::vector<Problem> samples = samples_of(kind, filters);
    if (filters.configs.empty()) add_dense_decodes(kernels, samples);
    for (const Selection& selection : possible_selections(kind, gpu, filters.configs)) {
      if (!fits(selection.config, kind) || broken_rule_on(gpu, selection.config) != nullptr) {
        continue;
      }
      for (const Problem& sample : samples) {
        if (sample.packed()) add(counting_source());
        if (sample.paged()) {
          std::ranges::for_each(paged_sources(sample, config_for(sample, selection)), add);
          continue;
        }
        add(source_for(sample, config_for(sample, selection)));
        if (!filters.backward) continue;
        add(source_for(for_training(sample), config_for(sample, selection)));
        for (const auto& kernel : backward_kernels_like(sample, selection.config.family(), gpu)) {
          add(kernel.source());
        }
      }
    }
  }
  return kernels;
}

}  // namespace tileattn::cuda
