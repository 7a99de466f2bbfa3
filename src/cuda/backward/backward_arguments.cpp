#include "cuda/backward/backward_arguments.hpp"

#include "cuda/common/problem_class.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/variant.hpp"

namespace tileattn::cuda {

using device::PrepareBackwardArguments;
using device::StatsTable;

std::int64_t stats_records(const Problem& problem) {
  return std::int64_t{tile_grid(problem, StatsTable::kSlotRows).tiles()} * StatsTable::kSlotRecords;
}

std::int64_t stats_bytes(const Problem& problem) {
  return stats_records(problem) *
         std::int64_t{sizeof(device::RowStats) + sizeof(device::RareRowStats)};
}

device::BackwardProblem backward_problem(const BackwardProblem& problem,
                                         const device::DkvSplits& splits, std::byte* stats,
                                         bool end_with_sequence) {
  const TileGrid grid = tile_grid(problem, StatsTable::kSlotRows);
  char* const records = reinterpret_cast<char*>(stats);
  char* const rare = records + stats_records(problem) * sizeof(device::RowStats);
  return {.forward = forward_problem(problem),
          .q = in_bytes<const char>(problem.q),
          .k = in_bytes<const char>(problem.k),
          .v = in_bytes<const char>(problem.v),
          .d_out = in_bytes<const char>(problem.d_out),
          .d_q = in_bytes<char>(problem.d_q),
          .d_k = in_bytes<char>(problem.d_k),
          .d_v = in_bytes<char>(problem.d_v),
          .splits = splits,
          .stats = {records, rare, grid.heads, grid.blocks, end_with_sequence},
          .scale = static_cast<float>(problem.scale)};
}

BackwardKernel preparing_kernel(const Problem& problem) {
  // It looks at each query's keys only once, so one variant serves all masks.
  return {.name = "prepare_backward",
          .config = {element_of(problem)},
          .variant = {.causal = true, .windowed = true, .batching = batching_of(problem)},
          .threads = PrepareBackwardArguments::kThreads,
          .shared_bytes = 0};
}

void prepare_backward(const BackwardProblem& problem, const device::BackwardProblem& on_device,
                      std::uint32_t* counters, const runtime::Gpu& gpu, void* stream) {
  const TileGrid grid = tile_grid(problem, StatsTable::kSlotRows);
  const PrepareBackwardArguments arguments{
      .problem = on_device,
      .d_lse = in_bytes<const char>(problem.d_lse, sizeof(float)),
      .order = {grid.batch_size, grid.heads, grid.blocks, grid.heads},  // as the rows usually lie
      .tiles = grid.tiles(),
      .counters = counters};
  preparing_kernel(problem).on(gpu).launch(grid.tiles(), &arguments, stream,
                                           {.is_dependent = true});
}

}  // namespace tileattn::cuda
