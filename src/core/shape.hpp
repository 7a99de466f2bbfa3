#pragma once

#include "core/problem.hpp"
#include "tileattn/shape.hpp"

namespace tileattn {

/// The problem of contiguous tensors of that shape on a GPU, with null data. A head dim that is
/// no multiple of 8 is padded, as the Python layer would. Throws if no GPU kernel takes the shape.
Problem problem_of(const Shape& shape, int gpu = 0);

/// The multiplications and additions of the two GEMMs, for the keys that each query sees.
double useful_flops(const Problem& problem);

}  // namespace tileattn
