#pragma once

#include <span>
#include <vector>

#include "core/problem.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/tune.hpp"

namespace tileattn::cuda {

using Progress = decltype(TuneOptions::progress);

/// Compiles, checks and times candidates that fit the problem. Sorted as tune() promises.
std::vector<Trial> run_trials(const Problem& problem, std::span<const Config> candidates,
                              const runtime::Gpu& gpu, const Progress& progress);

}  // namespace tileattn::cuda
