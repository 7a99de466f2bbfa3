#include "cuda/configs/default_config.hpp"
#include "device/shared/hopper_rules.hpp"

namespace tileattn::cuda {
namespace {

/// A third warpgroup hides more of the softmax, but its tile wastes much of a short sequence.
HopperConfig with_three_warpgroups(DType dtype, int d_head) {
  return {.dtype = dtype,
          .d_head = d_head,
          .B_r = 192,
          .B_c = d_head == 128 ? 80 : 96,
          .stages = 3,
          .q_in_registers = d_head <= 64};
}

}  // namespace

// From measurements on an H100.
HopperConfig default_hopper_config(const ProblemClass& problem) {
  HopperConfig config{.dtype = problem.dtype, .d_head = problem.d_head};
  const bool is_long = problem.lengths == LengthClass::lengthy;
  if (problem.d_head > 128) {
    config.B_c = problem.d_head == 192 ? 96 : 64;  // the most that shared memory holds
    config.cluster = is_long ? 2 : 1;
    return config;
  }
  if (is_long && (problem.causal || problem.d_head < 128)) {
    return with_three_warpgroups(problem.dtype, problem.d_head);
  }
  config.q_in_registers = true;
  config.overlap = is_long;
  config.B_c = is_long ? 112 : 128;  // the overlap needs registers
  config.stages = problem.d_head == 128 && !is_long ? 2 : 3;
  config.cluster = problem.d_head == 128 && problem.causal ? 2 : 1;
  return config;
}

HopperConfig adapted(const HopperConfig& config, const ExtraWork& work) {
  if (work.bytes_per_score == 0) {
    const bool outlasts_overlap = work.modifies_scores && config.overlap && config.d_head <= 128;
    return outlasts_overlap ? with_three_warpgroups(config.dtype, config.d_head) : config;
  }
  constexpr int kMostTileRegisters = 192;
  HopperConfig roomy{.dtype = config.dtype, .d_head = config.d_head};
  const auto registers = [&] {
    return device::hopper::tile_registers(roomy) + roomy.B_c * work.bytes_per_score / 8;
  };
  while (registers() > kMostTileRegisters || device::hopper::broken_rule(roomy) != nullptr) {
    roomy.B_c -= 32;
  }
  return roomy;
}

}  // namespace tileattn::cuda
