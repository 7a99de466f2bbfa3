#pragma once

#include <cstddef>
#include <vector>

#include "core/backward_problem.hpp"
#include "cuda/backward/backward_kernel.hpp"

namespace tileattn::cuda {

/// Those that follow the preparing kernel, in their order.
std::vector<BackwardKernel> hopper_backward_kernels(const Problem& problem);

std::size_t hopper_backward_workspace_bytes(const BackwardProblem& problem);

/// Queues dQ, dK and dV of a problem that has queries and keys. Returns what later kernels need.
device::BackwardProblem launch_hopper_backward(const BackwardProblem& problem,
                                               const device::DkvSplits& splits,
                                               const runtime::Gpu& gpu, void* stream);

}  // namespace tileattn::cuda
