#pragma once

#include "core/problem.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/ampere_config.hpp"

namespace tileattn::cuda {

void launch(const Problem& problem, const AmpereConfig& config, const runtime::Gpu& gpu,
            void* stream);

}  // namespace tileattn::cuda
