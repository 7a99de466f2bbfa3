// What the kernels for the gradients of captured arrays are told at their launch.
#pragma once

#include "device/shared/backward_arguments.hpp"

namespace tileattn::device {

/// A float that bounds the terms of each array, and then a double for each entry that is wanted.
struct CapturedSums {
  static constexpr int kMostArrays = 128;
  static constexpr int kBoundsBytes = kMostArrays * kFloatBytes;

  [[nodiscard]] constexpr bool is_wanted(int array) const {
    return firsts[array + 1] > firsts[array];
  }
  [[nodiscard]] constexpr char* bound_of(int array) const { return data + array * kFloatBytes; }
  [[nodiscard]] constexpr char* at(int array, u32 entry) const {
    return data + kBoundsBytes + u64{firsts[array] + entry} * sizeof(double);
  }

  char* data;
  u32 firsts[kMostArrays + 1];
};

enum class CapturedPass { plain, bounding, exact };

struct CapturedGradientArguments {
  BackwardProblem problem;
  TileOrder order;
  CapturedSums sums;
  CapturedPass pass;
  double room;  ///< times an array's bound, a number in whose binade all its sums would fit
};

struct RoundSumsArguments {
  static constexpr int kThreads = 256;

  const char* sums;  ///< null for zeros
  char* floats;
  i64 count;
};

}  // namespace tileattn::device
