// Attention on a GPU: dense, packed or paged, forward or backward.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "core/problem.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

struct Plan;

/// What a non-empty problem has use for. If the stream is known, and is not being captured into a
/// graph, that may be less.
std::size_t workspace_bytes(const Problem& problem, const KernelChoice& choice,
                            std::optional<void*> stream = std::nullopt);

/// Queues a non-empty problem on a stream of its device. Its workspace has those bytes or, unless
/// it has a cache, may be null.
void attention(const Problem& problem, const KernelChoice& choice, void* stream);

/// The same for a backward pass, which may be empty. Of a config, only the family counts.
std::size_t workspace_bytes(const BackwardProblem& problem, const KernelChoice& choice);
void backward(const BackwardProblem& problem, const KernelChoice& choice, void* stream);

/// Calls `work`, and returns the plans that any thread ran meanwhile.
std::vector<Plan> logged_plans(const std::function<void()>& work);

}  // namespace tileattn::cuda
