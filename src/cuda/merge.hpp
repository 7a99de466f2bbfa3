#pragma once

#include <optional>
#include <vector>

#include "core/merge_problem.hpp"
#include "runtime/compiler.hpp"

namespace tileattn::cuda {

/// Queues a merge that has rows: one launch for every kMergePartsPerLaunch parts.
void merge(const MergeProblem& problem, void* stream);

/// Every kernel that a merge can get, on any GPU. They use no shared memory.
std::vector<runtime::KernelSource> merge_sources(std::optional<DType> only = std::nullopt);

}  // namespace tileattn::cuda
