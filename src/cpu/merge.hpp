#pragma once

#include "core/merge_problem.hpp"

namespace tileattn::cpu {

/// Returns when it is done. The number of threads changes no bit.
void merge(const MergeProblem& problem);

}  // namespace tileattn::cpu
