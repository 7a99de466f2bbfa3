// A Hopper forward kernel that widens e4m3 keys itself takes half as long again, since each tile
// repeats that. So a call with many queries for each key first widens them into its workspace.
#pragma once

#include "cuda/common/family.hpp"

namespace tileattn::cuda {

/// That of the call on the widened keys and values, if it is worth making.
std::optional<ProblemShape> shape_after_widening(const ProblemShape& shape);

/// For a plan that has the launches of the `wide` one from `first_launch` on. It makes those read
/// the widened keys, and puts the kernel that writes them before all.
void widen_first(Plan& plan, const Plan& wide, std::size_t first_launch);

}  // namespace tileattn::cuda
