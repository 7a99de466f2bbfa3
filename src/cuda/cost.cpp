#include "cuda/cost.hpp"

#include <algorithm>

#include "core/describe.hpp"
#include "cuda/families.hpp"
#include "cuda/forward_arguments.hpp"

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

Cost cost_of(const Problem& problem, const Config& config, const runtime::Card& card) {
  const Footprint block = footprint_of(config);
  const int64_t tiles = tile_grid(problem, block.B_r).tiles();
  const auto* hopper = config.get_if<HopperConfig>();
  const bool is_persistent = hopper != nullptr && hopper->persistent;
  const double steps = static_cast<double>(problem.batch * problem.heads) *
                       static_cast<double>(steps_per_head(problem, block));
  const double q_and_out_rows = 2.0 * static_cast<double>(tiles) * block.B_r;
  const double k_and_v_rows = 2 * steps * block.B_c;
  const auto row_bytes = static_cast<double>(problem.dim * size_of(problem.dtype));
  return {.threads = block.threads,
          .shared_bytes = block.shared_bytes,
          .ctas = is_persistent ? std::min<int64_t>(tiles, card.sm_count) : tiles,
          .steps = steps,
          .gemm_flops = steps * 4 * block.B_r * block.B_c * config.d_head(),
          .softmax_flops = steps * block.B_r * (4 * block.B_c + config.d_head() + 4),
          .bytes_moved = (q_and_out_rows + k_and_v_rows) * row_bytes};
}

}  // namespace tileattn::cuda
