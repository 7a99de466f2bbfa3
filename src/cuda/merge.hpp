#pragma once

#include "core/merge_problem.hpp"
#include "cuda/common/kernel_spec.hpp"

namespace tileattn::cuda {

/// Queues a merge that has rows: one launch for every kMergePartsPerLaunch parts.
void merge(const MergeProblem& problem, void* stream);

/// It moves 16 bytes at a time if `is_vectorised`, and else takes any layout.
KernelSpec merge_kernel(DType dtype, bool is_vectorised);

}  // namespace tileattn::cuda
