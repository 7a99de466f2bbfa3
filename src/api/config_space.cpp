#include "tileattn/config_space.hpp"

#include "cuda/configs/ampere_space.hpp"
#include "cuda/configs/hopper_space.hpp"

namespace tileattn {

std::vector<Config> configs(Space space, std::optional<DType> dtype, int d_head) {
  const auto of_dtype = [&](DType one) {
    return space == Space::hopper ? cuda::hopper_space(one, d_head)
                                  : cuda::ampere_space(space, one, d_head);
  };
  std::vector<Config> found = of_dtype(dtype.value_or(DType::fp16));
  if (!dtype && space != Space::ladder) {
    const std::vector<Config> bf16 = of_dtype(DType::bf16);
    found.insert(found.end(), bf16.begin(), bf16.end());
  }
  return found;
}

}  // namespace tileattn
