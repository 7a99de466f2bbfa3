// The kernel for key_indices at any head dim: its tiles, and what it is told at its launch.
#pragma once

#include "device/shared/forward_arguments.hpp"

namespace tileattn::device {

struct SparseConfig {
  static constexpr int kWarps = 4;
  static constexpr int kHeads = 16;  ///< of a group, in one tile

  /// Of a warp's step.
  [[nodiscard]] constexpr int keys() const { return d_head <= 128 ? 32 : 16; }
  /// Registers hold no more of the output, so the widest heads take two thread blocks a tile.
  [[nodiscard]] constexpr int value_columns() const { return min_of(d_head, 256); }
  [[nodiscard]] constexpr int warp_bytes() const {
    return bytes_of(element, keys() * (d_head + value_columns()));
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return bytes_of(element, kHeads * d_head) + kWarps * (warp_bytes() + kHeads * 2 * kFloatBytes);
  }

  Element element;
  int d_head;
};

struct SparseArguments {
  Tensor<const char> q, k, v;
  ForwardProblem problem;
  Divisor column_tiles;
  Divisor group_tiles;  ///< how many tiles cover a group's heads
  Divisor head_tiles;   ///< and all heads
  Divisor rows;         ///< of q, in each entry of its batch axis
};

}  // namespace tileattn::device
