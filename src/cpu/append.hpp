#pragma once

#include "core/append_problem.hpp"

namespace tileattn::cpu {

/// Runs a non-empty problem on this thread.
void append(const AppendProblem& problem);

}  // namespace tileattn::cpu
