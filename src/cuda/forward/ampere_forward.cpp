#include "cuda/forward/ampere_forward.hpp"

#include "cuda/forward/forward_kernel.hpp"
#include "cuda/forward_arguments.hpp"
#include "device/shared/ampere_rules.hpp"

namespace tileattn::cuda {

void launch(const Problem& problem, const AmpereConfig& config, const runtime::Gpu& gpu,
            void* stream) {
  const TileGrid grid = tile_grid(problem, config.B_r);
  const device::AmpereForwardArguments arguments{.q = in_bytes<const char>(problem.q),
                                                 .k = in_bytes<const char>(problem.k),
                                                 .v = in_bytes<const char>(problem.v),
                                                 .problem = forward_problem(problem),
                                                 .order = tile_order(problem, grid, gpu)};
  forward_kernel(problem, config, gpu)
      .launch(grid.tiles() * device::ampere::blocks_per_tile(config), &arguments, stream);
}

}  // namespace tileattn::cuda
