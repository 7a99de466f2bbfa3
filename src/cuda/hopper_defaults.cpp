#include "cuda/default_config.hpp"
#include "device/shared/hopper_rules.hpp"

namespace tileattn::cuda {

// From measurements on an H100.
HopperConfig default_hopper_config(const ProblemClass& problem) {
  HopperConfig config{.dtype = problem.dtype, .d_head = problem.d_head};
  const bool is_long = problem.lengths == LengthClass::lengthy;
  if (problem.d_head > 128) {
    config.B_c = problem.d_head == 192 ? 96 : 64;  // the most that shared memory holds
    config.cluster = is_long ? 2 : 1;
  } else if (is_long) {
    // A third warpgroup hides more of the softmax, but its tile wastes much of a short sequence.
    config.B_r = 192;
    config.B_c = problem.d_head == 128 ? 80 : 96;
    config.stages = 3;
    config.q_in_registers = problem.d_head <= 64;
  } else {
    config.stages = problem.d_head == 128 ? 2 : 3;
    config.q_in_registers = true;
    config.cluster = problem.d_head == 128 && problem.causal ? 2 : 1;
  }
  return config;
}

HopperConfig with_room(const HopperConfig& config, int bytes) {
  constexpr int kMostTileRegisters = 192;
  HopperConfig roomy{.dtype = config.dtype, .d_head = config.d_head};
  const auto registers = [&] {
    return device::hopper::tile_registers(roomy) + roomy.B_c * bytes / 8;
  };
  while (registers() > kMostTileRegisters || device::hopper::broken_rule(roomy) != nullptr) {
    roomy.B_c -= 32;
  }
  return roomy;
}

}  // namespace tileattn::cuda
