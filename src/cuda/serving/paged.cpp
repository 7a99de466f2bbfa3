// Short requests go to the decode kernel and long ones to a forward kernel. Only the card knows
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
#include "cuda/serving/decode.hpp"
#include "cuda/serving/decode_kernels.hpp"

namespace tileattn::cuda {
namespace {

bool hopper_takes_pages(const Problem& problem) {
  const Cache& cache = problem.cache;
  // Its consumers clear the tail of V at a tile's first block, which must be the last keys'.
  const bool starts_at_end = problem.causal || !problem.alibi_slopes;
  const bool has_its_counter = !problem.packed() || may_decode(problem);
  return cache.pages > 0 && has_its_counter && has_whole_runs(cache) && starts_at_end &&
         suits_hopper(problem);
}

Config prefill_config(const Problem& problem, const KernelChoice& choice,
                      const runtime::Card& card) {
  ProblemClass kind = class_of(problem);
  if (problem.batch_invariant) kind.lengths = LengthClass::lengthy;
  Selection selection = select(kind, card, choice);
  if (selection.config.family() == Family::hopper && !hopper_takes_pages(problem)) {
    selection = tuned_or_default(kind, card, Family::ampere);
  }
  return config_for(problem, selection);
}

}  // namespace

std::size_t paged_workspace_bytes(const Problem& problem) {
  const runtime::Card& card = runtime::card(problem.device.index);
  return may_decode(problem) ? decode_workspace_bytes(problem, card) : kTileCounterBytes;
}

void attention_paged(const Problem& problem, const KernelChoice& choice, void* stream) {
  const runtime::Card& card = runtime::card_for(problem.device.index, stream);
  if (!may_decode(problem)) {
    return launch_forward(problem, prefill_config(problem, choice, card), card, stream);
  }
  std::optional<Config> prefill;
  if (problem.packed()) {
    prefill = prefill_config(problem, choice, card);
    forward_kernel(problem, *prefill, card);  // any refusal comes before the first launch
  }
  const DecodeLaunch decode(problem, card, prefill && prefill->family() == Family::hopper);
  decode.launch_pieces(stream);
  if (prefill) launch_forward(problem, *prefill, card, stream);
  decode.launch_combining(stream);
}

std::vector<runtime::KernelSource> paged_sources(const Problem& problem, const Config& config) {
  std::vector<runtime::KernelSource> sources;
  if (config.family() == Family::ampere || hopper_takes_pages(problem)) {
    sources.push_back(source_for(problem, config));
  }
  if (most_decoded(problem) > 0) {
    std::ranges::move(decode_sources(problem), std::back_inserter(sources));
  }
  return sources;
}

}  // namespace tileattn::cuda
