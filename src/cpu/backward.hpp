#pragma once

#include "core/backward_problem.hpp"

namespace tileattn::cpu {

struct Kernel;

/// Runs a problem, which may be empty, on the CPU and returns when it is done.
void backward(const BackwardProblem& problem);

/// The same, with the caller's choices in place of the environment's.
void backward(const BackwardProblem& problem, const Kernel& kernel, int max_threads);

}  // namespace tileattn::cpu
