// The search spaces of the Ampere family.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "tileattn/config_space.hpp"

namespace tileattn::cuda {

/// What each rung of the ladder adds to the one before it.
inline constexpr std::array<std::string_view, 7> kLadderLabels = {
    "async copies",  "swizzled tiles",    "eager loads", "fragment loads",
    "double buffer", "optimised softmax", "tuned config"};

std::vector<Config> ampere_space(Space space, DType dtype, int d_head);

}  // namespace tileattn::cuda
