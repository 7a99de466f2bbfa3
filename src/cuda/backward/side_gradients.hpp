// What ends the backward pass of every family: what is left to do of dK and dV,
// and the gradients of the sinks and the bias.
#pragma once

#include <vector>

#include "core/backward_problem.hpp"
#include "cuda/backward/backward_kernel.hpp"

namespace tileattn::cuda {

/// Queues those that the problem has. Unless it is empty, the table of RowStats is filled by then.
void launch_side_gradients(const BackwardProblem& problem, const device::BackwardProblem& on_device,
                           const runtime::Gpu& gpu, void* stream);

/// For a call that wants every gradient.
std::vector<BackwardKernel> side_gradient_kernels(const Problem& problem);

}  // namespace tileattn::cuda
