#include "cuda/backward/ampere_backward.hpp"

#include <algorithm>
#include <cstdint>

#include "cuda/backward/ampere_backward_defaults.hpp"
#include "cuda/backward/backward_arguments.hpp"
#include "cuda/configs/problem_class.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/variant.hpp"

namespace tileattn::cuda {
namespace {

using device::ampere::BackwardArguments;
using device::ampere::Kept;

BackwardKernel kernel_keeping(Kept kept, const Problem& problem, const runtime::Card& card) {
  device::Variant variant = variant_for(problem, Family::ampere, d_head_of(problem));
  variant.sinks = false;  // they are in the LSE
  const device::BackwardConfig config = ampere_backward_config(problem, variant, kept, card);
  return {.name = kept == Kept::queries ? "ampere_backward_queries" : "ampere_backward_keys",
          .config = config,
          .variant = variant,
          .threads = 32 * config.warps,
          .shared_bytes = device::ampere::BackwardPlan(config, variant, kept).shared_bytes};
}

/// How many KV heads run side by side: few, so that they share the L2, but with enough tiles for
/// the short ones to fill in beside the long ones. Packed sequences lie in no order of length.
int section_heads(const Problem& problem, const TileGrid& grid, const runtime::Card& card) {
  constexpr int kTilesPerSm = 8;
  const int all = grid.samples * grid.heads;
  if (problem.packed()) return all;
  if (!problem.causal) return 1;
  const int sections =
      std::max(all / device::ceil_div(kTilesPerSm * card.sm_count, grid.blocks), 1);
  return device::ceil_div(all, sections);
}

}  // namespace

std::size_t ampere_backward_workspace_bytes(const BackwardProblem& problem) {
  return stats_bytes(problem);
}

device::BackwardProblem launch_ampere_backward(const BackwardProblem& problem,
                                               const device::KeyShares& shares,
                                               const runtime::Card& card, void* stream) {
  const BackwardKernel for_keys = kernel_keeping(Kept::keys, problem, card);
  const BackwardKernel for_queries = kernel_keeping(Kept::queries, problem, card);
  const TileGrid keys = key_tile_grid(problem, for_keys.config.B_c, shares.count);
  const TileGrid queries = tile_grid(problem, for_queries.config.B_r);
  const auto on_device =
      backward_problem(problem, shares, static_cast<std::byte*>(problem.workspace));
  prepare_backward(problem, on_device, nullptr, card, stream);

  const BackwardArguments of_keys{
      .problem = on_device,
      .order = {keys.samples, keys.heads, keys.blocks, section_heads(problem, keys, card)}};
  for_keys.on(card).launch(keys.tiles(), &of_keys, stream);
  const BackwardArguments of_queries{.problem = on_device,
                                     .order = tile_order(problem, queries, card)};
  for_queries.on(card).launch(queries.tiles(), &of_queries, stream);
  return on_device;
}

std::vector<BackwardKernel> ampere_backward_kernels(const Problem& problem,
                                                    const runtime::Card& card) {
  return {kernel_keeping(Kept::keys, problem, card), kernel_keeping(Kept::queries, problem, card)};
}

}  // namespace tileattn::cuda
