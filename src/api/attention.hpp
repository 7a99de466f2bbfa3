#pragma once

#include "core/problem.hpp"
#include "core/validate.hpp"
#include "tileattn/attention.hpp"

namespace tileattn {

/// attention() or, if the inputs have a packing, attention_varlen().
void check_and_run(const Inputs& inputs, const View& out);

/// The same, for a caller who has already checked the problem and its tensors' layouts.
void run_checked(const Problem& problem, const AttentionOptions& options);

}  // namespace tileattn
