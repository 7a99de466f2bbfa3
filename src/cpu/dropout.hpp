#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "cpu/samples.hpp"

namespace tileattn::cpu {

/// Writes the factor by which dropout multiplies a query's weight for each of `keys`.
void draw_dropout_gains(const Problem& problem, std::int64_t sample, std::int64_t head,
                        std::int64_t query, Span keys, float* gains);

}  // namespace tileattn::cpu
