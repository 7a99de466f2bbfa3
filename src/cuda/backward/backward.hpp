#pragma once

#include <cstddef>
#include <vector>

#include "core/backward_problem.hpp"
#include "cuda/backward/backward_kernel.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

std::size_t backward_workspace_bytes(const BackwardProblem& problem, const KernelChoice& choice);

/// Queues the problem on a stream of its device. Of a config, only the family counts.
void backward(BackwardProblem problem, const KernelChoice& choice, void* stream);

/// Every kernel that a call launches in that family, if it wants all gradients. Needs no data.
std::vector<BackwardKernel> backward_kernels(const Problem& problem, Family family,
                                             const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
