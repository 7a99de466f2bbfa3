// Short requests go to the decode kernel and long ones to a forward kernel. Only the GPU knows
// which a packed batch has, so there both run, and each passes over the other's. The one is bound
// by memory and the other by arithmetic, so the Hopper family runs beside the decode kernel.
#include "cuda/serving/paged.hpp"

#include <algorithm>
#include <iterator>
#include <optional>

#include "cuda/configs/families.hpp"
#include "cuda/configs/selection.hpp"
#include "cuda/forward/forward_kernel.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/hopper_maps.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernel_table.hpp"
#include "cuda/packing.hpp"
#include "cuda/serving/decode.hpp"
#include "cuda/serving/decode_kernels.hpp"
#include "cuda/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

bool hopper_takes_pages(const Problem& problem) {
  const Cache& cache = problem.cache;
  // Its consumers clear the ends of V at a tile's first and last block, which must be the keys'
  // own.
  const bool starts_at_end = problem.causal || !problem.alibi_slopes;
  const bool has_its_counter = !problem.packed() || may_decode(problem);
  return cache.pages > 0 && has_its_counter && has_whole_runs(cache) && starts_at_end &&
         suits_hopper(problem);
}

Config prefill_config(const Problem& problem, const KernelChoice& choice, const runtime::Gpu& gpu) {
  ProblemClass kind = class_of(problem);
  if (problem.batch_invariant) kind.lengths = LengthClass::lengthy;
  Selection selection = select(kind, gpu, choice);
  if (selection.config.family() == Family::hopper && !hopper_takes_pages(problem)) {
    selection = tuned_or_default(kind, gpu, Family::ampere);
  }
  return config_for(problem, selection);
}

struct SpoilingKey {
  device::Batching batching;
  int gpu;

  friend bool operator==(const SpoilingKey&, const SpoilingKey&) = default;
  [[nodiscard]] std::size_t hash() const { return gpu; }
};

void spoil_bad_requests(const Problem& problem, const runtime::Gpu& gpu, void* stream) {
  if (problem.batch == 0) return;
  static KernelTable<SpoilingKey> kernels;
  const runtime::Kernel& kernel = kernels.find_or_load({batching_of(problem), gpu.index}, [&] {
    return runtime::Kernel(gpu, spoiling_source(problem), device::SpoilArguments::kThreads, 0);
  });
  const device::SpoilArguments arguments{forward_problem(problem), static_cast<int>(problem.heads)};
  kernel.launch(problem.batch, &arguments, stream, {.is_dependent = true});
}

}  // namespace

runtime::KernelSource spoiling_source(const Problem& problem) {
  const device::Variant variant{.batching = batching_of(problem), .paged = true};
  return instantiate(concat("tileattn_spoil_bad_", words_of(variant), "requests"),
                     "spoil_bad_requests", concat("SpoilBadRequests<", cpp_literal(variant), '>'));
}

std::size_t paged_workspace_bytes(const Problem& problem) {
  const runtime::Gpu& gpu = runtime::gpu(problem.device.index);
  return may_decode(problem) ? decode_workspace_bytes(problem, gpu) : kTileCounterBytes;
}

void attention_paged(Problem problem, const KernelChoice& choice, void* stream) {
  const runtime::Gpu& gpu = runtime::gpu_for(problem.device.index, stream);
  count_sequences(problem, gpu, stream);
  if (!may_decode(problem)) {
    launch_forward(problem, prefill_config(problem, choice, gpu), gpu, stream);
    return spoil_bad_requests(problem, gpu, stream);
  }
  std::optional<Config> prefill;
  if (problem.packed()) {
    prefill = prefill_config(problem, choice, gpu);
    forward_kernel(problem, *prefill, gpu);  // any refusal comes before the first launch
  }
  const DecodeLaunch decode(problem, gpu, prefill && prefill->family() == Family::hopper);
  decode.launch_pieces(stream);
  if (prefill) launch_forward(problem, *prefill, gpu, stream);
  decode.launch_combining(stream);
}

std::vector<runtime::KernelSource> paged_sources(const Problem& problem, const Config& config) {
  std::vector<runtime::KernelSource> sources{spoiling_source(problem)};
  if (config.family() == Family::ampere || hopper_takes_pages(problem)) {
    sources.push_back(source_for(problem, config));
  }
  if (most_decoded(problem) > 0) {
    std::ranges::move(decode_sources(problem), std::back_inserter(sources));
  }
  return sources;
}

}  // namespace tileattn::cuda
