#pragma once

#include <optional>
#include <vector>

#include "core/append_problem.hpp"
#include "runtime/compiler.hpp"

namespace tileattn::cuda {

/// Queues a non-empty problem, in one launch.
void append(const AppendProblem& problem, void* stream);

/// Every kernel that an append can get, on any GPU. They use no shared memory.
std::vector<runtime::KernelSource> append_sources(std::optional<DType> only = std::nullopt);

}  // namespace tileattn::cuda
