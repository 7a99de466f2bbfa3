#pragma once

#include <cstdint>
#include <optional>

#include "core/problem.hpp"
#include "tileattn/shape.hpp"

namespace tileattn {

/// The problem of contiguous tensors of that shape on a GPU, with null data. A head dim that is
/// no multiple of 8 is padded, as the Python layer would. Throws if no GPU kernel takes the shape.
Problem problem_of(const Shape& shape, int gpu = 0);

/// How many pairs of a query and a key a window keeps in one sequence. A causal mask is a `right`
/// of 0.
double visible_pairs(std::int64_t seq_q, std::int64_t seq_k, std::optional<std::int64_t> left,
                     std::optional<std::int64_t> right);

/// The multiplications and additions of the two GEMMs, for the keys that each query sees.
double useful_flops(const Problem& problem);

}  // namespace tileattn
