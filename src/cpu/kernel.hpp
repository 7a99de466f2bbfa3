#pragma once

#include <cstdint>

#include "core/backward_problem.hpp"
#include "core/problem.hpp"
#include "cpu/schedule.hpp"

namespace tileattn::cpu {

class Claim;
class GradientSums;

/// What simd/ exports from each of its builds.
struct Kernel {
  /// The query rows that advance together. Tasks are cut at multiples of it.
  int panel_rows;

  /// Computes tasks until the schedule has none left. Threads may share the schedule.
  void (*forward)(const Problem& problem, Schedule& schedule);

  /// Likewise, with a claim for each thread. Sums are null for a gradient that is not wanted.
  void (*backward)(const BackwardProblem& problem, Claim& claim, GradientSums* d_bias,
                   GradientSums* d_sinks);

  /// Rounds `count` numbers to `dtype`, and writes them `stride` elements apart.
  void (*narrow)(const float* from, std::int64_t count, DType dtype, void* to, std::int64_t stride);
};

}  // namespace tileattn::cpu
