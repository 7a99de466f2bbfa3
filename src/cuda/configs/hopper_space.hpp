#pragma once

#include <vector>

#include "tileattn/config.hpp"

namespace tileattn::cuda {

/// Throws if no kernel has that dtype or d_head.
std::vector<Config> hopper_space(DType dtype, int d_head);

}  // namespace tileattn::cuda
