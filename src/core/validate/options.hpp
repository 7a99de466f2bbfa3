// The part of validation that fills in a Problem whose dtype, device and sizes are already known.
#pragma once

#include "core/problem.hpp"
#include "tileattn/attention.hpp"

namespace tileattn {

/// Sets the batch too, so it comes before check_options().
void check_packing(Problem& problem, const Packing& packing);

/// All options but `lse` and `workspace`, which are written to.
void check_options(Problem& problem, const AttentionOptions& options);

}  // namespace tileattn
