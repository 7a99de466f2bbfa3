#pragma once

#include <cstddef>

#include "core/backward_problem.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const KernelChoice& choice);

/// Queues the problem on a stream of its device. Of a config, only the family counts.
void backward(const BackwardProblem& problem, const KernelChoice& choice, void* stream);

}  // namespace tileattn::cuda
