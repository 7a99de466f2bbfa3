#include "cuda/backward/ampere_backward.hpp"

#include <algorithm>
#include <cstdint>

#include "cuda/backward/ampere_backward_defaults.hpp"
#include "cuda/backward/backward_arguments.hpp"
#include "cuda/common/problem_class.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/variant.hpp"

namespace tileattn::cuda {
namespace {

using device::ampere::BackwardArguments;
using device::ampere::Kept;

BackwardKernel kernel_keeping(Kept kept, const Problem& problem, const runtime::Gpu& gpu) {
  device::Variant variant = variant_for(problem, Family::ampere, d_head_of(problem));
  variant.sinks = false;  // they are in the LSE
  const device::BackwardConfig config = ampere_backward_config(problem, variant, kept, gpu);
  return {.name = kept == Kept::queries ? "ampere_backward_queries" : "ampere_backward_keys",
          .config = config,
          .variant = variant,
          .threads = 32 * config.warps,
          .shared_bytes = device::ampere::BackwardLayout(config, variant, kept).shared_bytes};
}

/// How many KV heads run side by side: few, so that they share the L2, but with enough tiles for
/// the short ones to fill in beside the long ones. Packed sequences lie in no order of length.
int section_heads(const Problem& problem, const TileGrid& grid, const runtime::Gpu& gpu) {
  constexpr int kTilesPerSm = 8;
  const int all = grid.batch_size * grid.heads;
  if (problem.packed()) return all;
  if (!problem.causal) return 1;
  const int sections = std::max(all / device::ceil_div(kTilesPerSm * gpu.sm_count, grid.blocks), 1);
  return device::ceil_div(all, sections);
}

}  // namespace

std::size_t ampere_backward_workspace_bytes(const BackwardProblem& problem) {
  return stats_bytes(problem);
}

device::BackwardProblem launch_ampere_backward(const BackwardProblem& problem,
                                               const device::DkvSplits& splits,
                                               const runtime::Gpu& gpu, void* stream) {
  const BackwardKernel for_keys = kernel_keeping(Kept::keys, problem, gpu);
  const BackwardKernel for_queries = kernel_keeping(Kept::queries, problem, gpu);
  const TileGrid keys = key_tile_grid(problem, for_keys.config.B_c, splits.count);
  const TileGrid queries = tile_grid(problem, for_queries.config.B_r);
  const auto on_device =
      backward_problem(problem, splits, static_cast<std::byte*>(problem.workspace));
  prepare_backward(problem, on_device, nullptr, gpu, stream);

  const BackwardArguments of_keys{
      .problem = on_device,
      .order = {keys.batch_size, keys.heads, keys.blocks, section_heads(problem, keys, gpu)}};
  for_keys.on(gpu).launch(keys.tiles(), &of_keys, stream);
  const BackwardArguments of_queries{.problem = on_device,
                                     .order = tile_order(problem, queries, gpu)};
  for_queries.on(gpu).launch(queries.tiles(), &of_queries, stream);
  return on_device;
}

std::vector<BackwardKernel> ampere_backward_kernels(const Problem& problem,
                                                    const runtime::Gpu& gpu) {
  return {kernel_keeping(Kept::keys, problem, gpu), kernel_keeping(Kept::queries, problem, gpu)};
}

}  // namespace tileattn::cuda
