#pragma once

#include <cstddef>
#include <vector>

#include "core/backward_problem.hpp"
#include "cuda/backward/backward_kernel.hpp"

namespace tileattn::cuda {

std::size_t ampere_backward_workspace_bytes(const BackwardProblem& problem);

/// Queues dQ, dK and dV of a problem that is not empty and has keys. Returns what the kernels that
/// follow need to know.
device::BackwardProblem launch_ampere_backward(const BackwardProblem& problem,
                                               const device::DkvSplits& splits,
                                               const runtime::Gpu& gpu, void* stream);

/// Those that come after prepare_backward. Throws if no tiles fit the GPU.
std::vector<BackwardKernel> ampere_backward_kernels(const Problem& problem,
                                                    const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
