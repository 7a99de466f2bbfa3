// The sizes of the kernel for short sequences, and what it is told at its launch.
#pragma once

#include "device/shared/element.hpp"
#include "device/shared/forward_arguments.hpp"

namespace tileattn::device {

struct ShortConfig {
  static constexpr int kMostKeys = 64;
  static constexpr int kLargestHeadDim = 128;
  static constexpr int kStep = 16;  ///< the queries of a step; `keys` is a multiple of it too
  static constexpr int kQueryStages = 2;

  [[nodiscard]] constexpr int warp_bytes() const {
    return bytes_of(element, (2 * keys + kQueryStages * kStep) * d_head);
  }

  /// Large tiles go in small blocks, which leave less of an SM's shared memory unused.
  [[nodiscard]] constexpr int warps() const {
    return warp_bytes() <= 12 * 1024 ? 4 : warp_bytes() <= 24 * 1024 ? 2 : 1;
  }
  [[nodiscard]] constexpr int shared_bytes() const { return warps() * warp_bytes(); }

  /// How many blocks fit the shared memory of an SM. The driver keeps 1 KiB for each.
  [[nodiscard]] constexpr int blocks_in(int shared_bytes_per_sm) const {
    return shared_bytes_per_sm / (shared_bytes() + 1024);
  }

  Element element;
  int d_head = 0;
  int keys = 0;  ///< of the one block that holds all keys of a sequence
};

struct ShortForwardArguments {
  Tensor<const char> q, k, v;
  ForwardProblem problem;
  Divisor heads;
  int warps;  ///< that have work: one for each head of each sequence
};

}  // namespace tileattn::device
