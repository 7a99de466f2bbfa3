// Checks of the lengths, pages and offsets of a call on a cache, which are in host memory. Each
// refuses the first entry that would make a result wrong. With `is_strict` it also refuses those
// that have a meaning but are seldom meant, such as a length below the request's new tokens.
#pragma once

#include "core/append_problem.hpp"
#include "core/problem.hpp"

namespace tileattn {

void check_entries(const Problem& problem, bool is_strict);
void check_entries(const AppendProblem& problem, bool is_strict);

}  // namespace tileattn
