#include "cuda/default_config.hpp"

namespace tileattn::cuda {

// From measurements on an H100.
HopperConfig default_hopper_config(const ProblemClass& problem) {
  HopperConfig config{.dtype = problem.dtype, .d_head = problem.d_head};
  const bool is_long = problem.lengths == LengthClass::lengthy;
  if (problem.d_head <= 64) {
    // Exponentials are the bottleneck here. A third warpgroup hides more of them, but its larger
    // tile wastes too much of a short sequence.
    config.B_r = is_long ? 192 : 128;
    config.q_in_registers = !is_long;
    config.stages = 3;
  } else if (problem.d_head == 128 && is_long && !problem.causal) {
    config.B_r = 192;  // a third less of K and V to fetch from the L2
    config.B_c = 80;
    config.stages = 3;
  } else if (problem.d_head <= 128) {
    config.q_in_registers = true;
  } else {
    config.B_c = problem.d_head == 192 ? 96 : 64;  // the most that shared memory holds
  }
  return config;
}

}  // namespace tileattn::cuda
