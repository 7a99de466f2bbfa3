// The public functions in steps, for a caller who allocates in between:
//
//   check_inputs()                              or check_backward()
//   check_outputs(), or adopt_outputs() for fresh ones
//   workspace_bytes()
//   check_workspace(), or set a fresh one       or check_backward_workspace()
//   run_checked()                               all tensors must be addressable by now
#pragma once

#include <cstddef>
#include <optional>

#include "core/validate/attention.hpp"

namespace tileattn {

std::size_t workspace_bytes(const Problem& problem, const AttentionOptions& options);
std::size_t workspace_bytes(const BackwardProblem& problem, const AttentionOptions& options);

void run_checked(const Problem& problem, const AttentionOptions& options,
                 const Paging* paging = nullptr);
void run_checked(BackwardProblem problem, const AttentionOptions& options);

/// All the steps.
void check_and_run(Inputs inputs, const View& out);
void check_and_run(const BackwardCall& call);

}  // namespace tileattn
