// From views to a BackwardProblem. Each check throws an Error that names the argument.
#pragma once

#include <cstddef>

#include "core/backward_problem.hpp"
#include "tileattn/backward.hpp"

namespace tileattn {

/// The arguments of attention_backward() or attention_varlen_backward().
struct BackwardCall {
  const BackwardTensors& tensors;
  const AttentionOptions& options;
  const Packing* packing = nullptr;
};

/// Checks all but the workspace, whose size depends on the problem.
BackwardProblem check_backward(const BackwardCall& call);

/// Checks that the workspace has `bytes` that nothing else in the call uses, and adopts it.
void check_backward_workspace(BackwardProblem& problem, const BackwardCall& call,
                              std::size_t bytes);

}  // namespace tileattn
