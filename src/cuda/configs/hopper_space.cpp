#include "cuda/configs/hopper_space.hpp"

#include "cuda/configs/config_product.hpp"
#include "device/shared/hopper_rules.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {

std::vector<Config> hopper_space(DType dtype, int d_head) {
  if (d_head > device::hopper::kLargestHeadDim) {
    refuse("the hopper space has no configs of d_head ", d_head,
           ": the family takes head dims up to ", device::hopper::kLargestHeadDim,
           "; for wider heads use the full space");
  }
  std::vector candidates{base_config<HopperConfig>(dtype, d_head)};
  vary(candidates, &HopperConfig::B_r, {128, 192});
  vary(candidates, &HopperConfig::B_c, {64, 80, 96, 112, 128, 160, 176, 208, 256});
  vary(candidates, &HopperConfig::stages, {2, 3});
  vary(candidates, &HopperConfig::q_in_registers, {false, true});
  // The product of these would be hundreds of kernels, so each is tried alone.
  for (const HopperConfig& plain : std::vector(candidates)) {
    candidates.emplace_back(plain).pingpong = false;
    candidates.emplace_back(plain).overlap = true;
    candidates.emplace_back(plain).cluster = 2;
    candidates.emplace_back(plain).persistent = false;
  }
  std::erase_if(candidates, [](const HopperConfig& candidate) {
    return device::hopper::broken_rule(candidate) != nullptr;
  });
  return {candidates.begin(), candidates.end()};
}

}  // namespace tileattn::cuda
