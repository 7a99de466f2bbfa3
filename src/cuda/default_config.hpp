// The configs that need no tuning.
#pragma once

#include "cuda/problem_class.hpp"
#include "runtime/card.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

bool has_measured_defaults(const runtime::Card& card);

/// Measured for that kind of card or, failing that, by a rule of thumb.
AmpereConfig default_ampere_config(const ProblemClass& problem, const runtime::Card& card);

HopperConfig default_hopper_config(const ProblemClass& problem);

/// A config for the same inputs whose threads have `bytes` of registers to spare for each score.
AmpereConfig with_room(const AmpereConfig& config, int bytes);
HopperConfig with_room(const HopperConfig& config, int bytes);

}  // namespace tileattn::cuda
