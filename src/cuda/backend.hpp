// The GPU back end: attention in both directions, appending to a KV cache, and merging.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "core/merge_problem.hpp"
#include "core/requests.hpp"
#include "cuda/common/family.hpp"

namespace tileattn::cuda {

/// The bytes that a non-empty problem can use.
std::size_t workspace_bytes(const Problem& problem, const KernelChoice& choice);

/// Queues a non-empty problem on a stream of its device. Its workspace has those bytes or, unless
/// it has a cache, may be null.
void attention(const Problem& problem, const KernelChoice& choice, void* stream);

/// The same for a backward pass, which may be empty. Of a config, only the family counts.
std::size_t workspace_bytes(const BackwardProblem& problem, const KernelChoice& choice);
void backward(const BackwardProblem& problem, const KernelChoice& choice, void* stream);

void classify_blocks(const ClassifyProblem& problem, void* stream);

struct LoggedCall {
  ProblemShape shape;  ///< the caller's, which its plan may have changed
  Plan plan;
  runtime::Gpu gpu;
  KernelChoice choice;
};

/// Calls `work`, and returns the attention calls that any thread made meanwhile.
std::vector<LoggedCall> logged_calls(const std::function<void()>& work);

/// Queues a non-empty problem, in one launch.
void append(const AppendProblem& problem, void* stream);

/// For k and v of fp16 or bf16. If it `quantises`, the cache is e4m3.
KernelSpec append_kernel(DType dtype, bool quantises = false);

/// Queues a merge that has rows: one launch for every kMergePartsPerLaunch parts.
void merge(const MergeProblem& problem, void* stream);

/// It moves 16 bytes at a time if `is_vectorised`, and else takes any layout.
KernelSpec merge_kernel(DType dtype, bool is_vectorised);

}  // namespace tileattn::cuda
