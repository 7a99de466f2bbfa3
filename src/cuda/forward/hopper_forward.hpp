#pragma once

#include "core/problem.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/hopper_config.hpp"

namespace tileattn::cuda {

void launch(const Problem& problem, const HopperConfig& config, const runtime::Gpu& gpu,
            void* stream);

}  // namespace tileattn::cuda
