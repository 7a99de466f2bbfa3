#include "cuda/forward/hopper_forward.hpp"

#include <algorithm>
#include <cstdint>

#include "cuda/common/problem_class.hpp"
#include "cuda/forward/forward_kernel.hpp"
#include "cuda/forward_arguments.hpp"
#include "cuda/hopper_maps.hpp"
#include "device/shared/hopper_rules.hpp"
#include "runtime/stream_counter.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using device::Multicast;
using device::Pairing;
using device::hopper::kWarpgroupRows;

/// Twin heads cost nothing. Twin blocks waste a tile if there is an odd number, and both visit the
/// keys of either. The batch plays no part, so that a sample's bits do not depend on it.
Multicast choose_twins(const Problem& problem, const TileGrid& grid) {
  if (problem.heads / problem.kv_heads % 2 == 0) return Multicast::heads;
  const bool wastes_little = grid.blocks >= 64 || (grid.blocks % 2 == 0 && !problem.causal);
  return wastes_little ? Multicast::blocks : Multicast::none;
}

Pairing choose_dealing(const Problem& problem) {
  if (!is_triangular(problem)) return Pairing::singly;
  // A ramp fetches its keys twice, which costs more than it saves where memory sets the pace.
  const bool is_memory_bound = problem.seq_q < 768 && problem.dim > 64;
  return is_memory_bound ? Pairing::pairs : Pairing::pairs_then_ramp;
}

/// Under a mask or a bias, each block retries tiles by itself.
bool may_pair(const Problem& problem, const HopperConfig& config) {
  return config.cluster == 2 && !problem.ragged() && !problem.mask && !problem.bias;
}

/// Returns the number of thread blocks.
unsigned plan_dense(device::HopperForwardArguments& arguments, const Problem& problem,
                    const HopperConfig& config, int sms, int resident_pairs) {
  TileGrid grid = tile_grid(problem, config.B_r);
  const Multicast multicast = resident_pairs > 0 ? choose_twins(problem, grid) : Multicast::none;
  if (multicast == Multicast::heads) grid.heads /= 2;
  if (multicast == Multicast::blocks) grid.blocks = device::ceil_div(grid.blocks, 2);
  arguments.multicast = multicast;

  const Pairing pairing = choose_dealing(problem);
  if (pairing != Pairing::singly) {  // the tile that is not full had better be the shortest
    const int rows = grid.blocks * config.B_r * (multicast == Multicast::blocks ? 2 : 1);
    const int step = config.B_r % config.B_c == 0 ? config.B_r : kWarpgroupRows;
    arguments.spare_rows = (rows - static_cast<int>(problem.seq_q)) / step * step;
  }
  arguments.schedule = {grid.batch_size, grid.heads, grid.blocks, pairing,
                        multicast == Multicast::none ? sms : resident_pairs};
  if (!config.persistent) arguments.schedule.launch_a_block_for_each_work_tile();
  return arguments.schedule.workers() * (multicast == Multicast::none ? 1 : 2);
}

unsigned plan_ragged(device::HopperForwardArguments& arguments, const Problem& problem,
                     const HopperConfig& config, const runtime::Gpu& gpu) {
  const TileGrid grid = tile_grid(problem, config.B_r);
  arguments.order = tile_order(problem, grid, gpu);
  arguments.tiles = grid.tiles();
  arguments.workers = config.persistent ? std::min(grid.tiles(), gpu.sm_count) : grid.tiles();
  return arguments.workers;
}

}  // namespace

void launch(const Problem& problem, const HopperConfig& config, const runtime::Gpu& gpu,
            void* stream) {
  if (!suits_hopper(problem)) {
    refuse(
        "the hopper family needs strides of q, k and v from 0 to 2^39; make them contiguous, or "
        "leave the config to the library");
  }
  const runtime::Kernel& kernel = forward_kernel(problem, config, gpu);
  device::HopperForwardArguments arguments{};
  arguments.problem = forward_problem(problem);
  const MapMaker maps{problem, kernel, config.d_head};
  maps.like_q(arguments.q, problem.q, problem.dim, kWarpgroupRows);
  maps.like_k(arguments.k, problem.k, problem.dim, config.B_c);
  maps.like_k(arguments.v, problem.v, problem.dim_v, config.B_c);
  const int pairs = may_pair(problem, config) ? kernel.resident_pairs(stream) : 0;
  const unsigned blocks = problem.ragged()
                              ? plan_ragged(arguments, problem, config, gpu)
                              : plan_dense(arguments, problem, config, gpu.sm_count, pairs);
  bool follows_memset = false;
  if (problem.paged() && problem.packed()) {  // the decode kernel has cleared it
    arguments.tiles_taken = static_cast<std::uint32_t*>(problem.workspace);
  } else if (arguments.tiles > arguments.workers) {
    arguments.tiles_taken = runtime::counter_of(stream, kernel);
    follows_memset = arguments.tiles_taken == nullptr && problem.workspace != nullptr;
  }
  if (follows_memset) {
    arguments.tiles_taken = static_cast<std::uint32_t*>(problem.workspace);
    kernel.clear(arguments.tiles_taken, stream);
  }
  kernel.launch(
      blocks, &arguments, stream,
      {.cluster = arguments.multicast == Multicast::none ? 1 : 2, .is_dependent = !follows_memset});
}

}  // namespace tileattn::cuda
