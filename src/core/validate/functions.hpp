// Checks of mask and score functions against the call that they are part of.
#pragma once

#include "core/problem.hpp"
#include "core/refusal.hpp"
#include "tileattn/attention.hpp"

namespace tileattn {

/// Enters score_mod, and mask_mod or block_mask, in a problem whose device and sizes are known.
void check_functions(Problem& problem, const AttentionOptions& options);

/// Refuses a view that is to be written if it overlaps an array that a function reads.
void check_apart_from_functions(Argument name, const ConstView& view,
                                const AttentionOptions& options);

ClassifyProblem check_classify(const Function& mask_mod, const View& keep, const View& full,
                               const ClassifyOptions& options);

}  // namespace tileattn
