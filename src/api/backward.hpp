#pragma once

#include <cstddef>

#include "core/validate/backward.hpp"

namespace tileattn {

/// attention_backward() or, if the call has a packing, attention_varlen_backward().
void check_and_run_backward(const BackwardCall& call);

/// The same in steps, for a caller who allocates the workspace in between: check_backward(), this,
/// check_backward_workspace() and run_checked_backward().
std::size_t checked_workspace_bytes(const BackwardProblem& problem,
                                    const AttentionOptions& options);

void run_checked_backward(BackwardProblem problem, const AttentionOptions& options);

}  // namespace tileattn
