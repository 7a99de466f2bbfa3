// The configs that need no tuning.
#pragma once

#include "cuda/common/problem_class.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

bool has_measured_defaults(const runtime::Gpu& gpu);

/// Measured for that kind of GPU or, failing that, by a rule of thumb.
AmpereConfig default_ampere_config(const ProblemClass& problem, const runtime::Gpu& gpu);

HopperConfig default_hopper_config(const ProblemClass& problem);

/// What a problem's features add to each step.
struct ExtraWork {
  bool modifies_scores;
  int bytes_per_score;  ///< of registers, for a bias or a mask
};

/// The config itself, or one for the same inputs that suits the work better.
AmpereConfig adapted(const AmpereConfig& config, const ExtraWork& work);
HopperConfig adapted(const HopperConfig& config, const ExtraWork& work);

}  // namespace tileattn::cuda
