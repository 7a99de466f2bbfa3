#include "cuda/offline/cost.hpp"

#include <algorithm>

#include "core/describe.hpp"
#include "cuda/configs/families.hpp"
#include "cuda/forward_arguments.hpp"
#include "device/shared/ampere_rules.hpp"

namespace tileattn::cuda {
namespace {

using std::int64_t;

/// A tile of queries visits the key tiles up to the last one that its last query sees.
int64_t steps_per_head(const Problem& problem, const Footprint& block) {
  int64_t steps = 0;
  for (int64_t first = 0; first < problem.seq_q; first += block.B_r) {
    const int64_t later_queries = std::max<int64_t>(problem.seq_q - first - block.B_r, 0);
    const int64_t keys = problem.seq_k - (problem.causal ? later_queries : 0);
    steps += device::ceil_div<int64_t>(std::max<int64_t>(keys, 0), block.B_c);
  }
  return steps;
}

}  // namespace

Cost cost_of(const Problem& problem, const Config& config, const runtime::Gpu& gpu) {
  const Footprint block = footprint_of(config);
  const int64_t tiles = tile_grid(problem, block.B_r).tiles();
  const auto* hopper = config.get_if<HopperConfig>();
  const bool is_persistent = hopper != nullptr && hopper->persistent;
  // Each block of a split tile works out all the scores, for its own columns of the output.
  const auto* ampere = config.get_if<AmpereConfig>();
  const int splits = ampere != nullptr ? device::ampere::blocks_per_tile(*ampere) : 1;
  const double steps = static_cast<double>(problem.batch * problem.heads) *
                       static_cast<double>(steps_per_head(problem, block));
  // A row of Q comes with one of O, and a row of K with one of V.
  const double rows = static_cast<double>(tiles) * block.B_r + steps * block.B_c;
  const auto row_bytes =
      static_cast<double>((splits * problem.dim + problem.dim_v) * size_of(problem.dtype));
  return {.threads = block.threads,
          .shared_bytes = block.shared_bytes,
          .ctas = is_persistent ? std::min<int64_t>(tiles, gpu.sm_count) : tiles * splits,
          .steps = steps,
          .gemm_flops = steps * 2 * block.B_r * block.B_c * (splits + 1) * config.d_head(),
          .softmax_flops = steps * block.B_r * (splits * (4 * block.B_c + 4) + config.d_head()),
          .bytes_moved = rows * row_bytes};
}

}  // namespace tileattn::cuda
