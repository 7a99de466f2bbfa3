#pragma once

#include "core/requests.hpp"
#include "cuda/common/kernel_spec.hpp"

namespace tileattn::cuda {

/// Queues a non-empty problem, in one launch.
void append(const AppendProblem& problem, void* stream);

KernelSpec append_kernel(DType dtype);

}  // namespace tileattn::cuda
