#pragma once

#include "core/problem.hpp"
#include "runtime/card.hpp"
#include "tileattn/hopper_config.hpp"

namespace tileattn::cuda {

void launch(const Problem& problem, const HopperConfig& config, const runtime::Card& card,
            void* stream);

}  // namespace tileattn::cuda
