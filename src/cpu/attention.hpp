#pragma once

#include "core/problem.hpp"
#include "cpu/settings.hpp"

namespace tileattn::cpu {

/// Runs a non-empty problem on the CPU and returns when it is done.
void attention(const Problem& problem);

/// The same, with the caller's choices in place of the environment's.
void attention(const Problem& problem, const Kernel& kernel, int max_threads);

}  // namespace tileattn::cpu
