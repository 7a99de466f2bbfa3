// From views to a MergeProblem. Each check throws an Error that names the argument.
#pragma once

#include <cstddef>
#include <span>

#include "core/merge_problem.hpp"

namespace tileattn {

/// Leaves the result and the workspace unset.
MergeProblem check_merge_parts(std::span<const ConstView> outs, std::span<const ConstView> lses);

MergeProblem check_merge(std::span<const ConstView> outs, std::span<const ConstView> lses,
                         const View& out, const View& lse, std::span<std::byte> workspace);

}  // namespace tileattn
