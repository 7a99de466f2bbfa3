#pragma once

#include <cstdint>
#include <optional>

#include "core/append_problem.hpp"
#include "core/problem.hpp"
#include "tileattn/paged.hpp"

namespace tileattn {

/// check_entries() on any device, strict if the paging asks for a check. On a GPU it waits
/// for the stream, and copies the tensors back.
void read_and_check_entries(Problem problem, const Paging& paging, const AttentionOptions& options);
void read_and_check_entries(AppendProblem problem, const Paging& paging, void* stream);

}  // namespace tileattn
