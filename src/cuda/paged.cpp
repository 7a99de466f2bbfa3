// Short requests go to the decode kernel and long ones to a forward kernel. Only the card knows
// which a packed batch has, so there both run, and each passes over the other's.
#include "cuda/paged.hpp"

#include <algorithm>
#include <iterator>

#include "cuda/decode.hpp"
#include "cuda/families.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/hopper_forward.hpp"
#include "cuda/selection.hpp"
#include "device/shared/decode_arguments.hpp"
#include "tileattn/attention.hpp"

namespace tileattn::cuda {
namespace {

bool hopper_takes_pages(const Problem& problem) {
  const Cache& cache = problem.cache;
  // Its consumers clear the tail of V at a tile's first block, which must be the last keys'.
  const bool starts_at_end = problem.causal || !problem.alibi_slopes;
  return cache.pages > 0 && has_whole_runs(cache) && starts_at_end && suits_hopper(problem);
}

void prefill(const Problem& problem, const KernelChoice& choice, const runtime::Card& card,
             void* stream) {
  ProblemClass kind = class_of(problem);
  if (problem.batch_invariant) kind.lengths = LengthClass::lengthy;
  Selection selection = select(kind, card, choice);
  if (selection.config.family() == Family::hopper && !hopper_takes_pages(problem)) {
    selection = tuned_or_default(kind, card, Family::ampere);
  }
  launch_forward(problem, config_for(problem, selection), card, stream);
}

}  // namespace

std::size_t paged_workspace_bytes(const Problem& problem) {
  const runtime::Card& card = runtime::card(problem.device.index);
  return kForwardWorkspaceBytes + (may_decode(problem) ? decode_workspace_bytes(problem, card) : 0);
}

void attention_paged(const Problem& problem, const KernelChoice& choice, void* stream) {
  const runtime::Card& card = runtime::card(problem.device.index);
  if (problem.packed() || !may_decode(problem)) prefill(problem, choice, card, stream);
  if (may_decode(problem)) {
    launch_decode(problem, static_cast<std::byte*>(problem.workspace) + kForwardWorkspaceBytes,
                  card, stream);
  }
}

std::vector<runtime::KernelSource> paged_sources(Problem problem, const Config& config) {
  std::vector<runtime::KernelSource> sources;
  if (config.family() == Family::ampere || hopper_takes_pages(problem))
    sources.push_back(source_for(problem, config));
  if (most_decoded(problem) == 0) return sources;
  problem.kv_heads = 1;
  for (problem.heads = 1; problem.heads <= device::DecodeConfig::kRows; problem.heads *= 2) {
    std::ranges::move(decode_sources(problem), std::back_inserter(sources));
  }
  return sources;
}

}  // namespace tileattn::cuda
