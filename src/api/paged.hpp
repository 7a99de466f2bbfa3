// attention_paged() in steps, for a caller who allocates in between:
//
//   check_paged_inputs()                    any layout of q
//   out_shape(), lse_shape()
//   check_outputs(), on the call's inputs() or, for fresh outputs, adopt_outputs()
//   checked_paged_workspace_bytes()
//   check_workspace()                       or, for a fresh one, set the problem's `workspace`
//   run_checked_paged()                     q and out must be addressable by now
#pragma once

#include <cstddef>

#include "core/validate/paged.hpp"

namespace tileattn {

std::size_t checked_paged_workspace_bytes(const Problem& problem, const AttentionOptions& options);

/// Looks at the paging's entries first, if it asks for that.
void run_checked_paged(const Problem& problem, const PagedCall& call);

}  // namespace tileattn
