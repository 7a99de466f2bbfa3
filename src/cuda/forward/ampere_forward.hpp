#pragma once

#include "core/problem.hpp"
#include "runtime/card.hpp"
#include "tileattn/ampere_config.hpp"

namespace tileattn::cuda {

void launch(const Problem& problem, const AmpereConfig& config, const runtime::Card& card,
            void* stream);

}  // namespace tileattn::cuda
