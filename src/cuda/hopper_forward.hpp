#pragma once

#include "core/problem.hpp"
#include "runtime/card.hpp"
#include "tileattn/hopper_config.hpp"

namespace tileattn::cuda {

/// Whether TMA can read it: no stride may be negative, or beyond its range.
bool suits_tma(const Rows<const void>& rows);

/// The same of q, k and v.
bool suits_hopper(const Problem& problem);

void launch(const Problem& problem, const HopperConfig& config, const runtime::Card& card,
            void* stream);

}  // namespace tileattn::cuda
