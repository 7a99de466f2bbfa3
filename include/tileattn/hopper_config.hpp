// Also compiled into the GPU kernels, so it includes no standard header.
#pragma once

#include "tileattn/dtype.hpp"

namespace tileattn {

/// A warp-specialised forward kernel of the Hopper family, for compute capability 9.0 only.
///
/// Above d_head 256 only `cluster` and `persistent` are free: B_r and B_c are 64, Q is in
/// registers, and there are 3 stages, without `pingpong` or `overlap`.
struct HopperConfig {
  DType dtype = DType::fp16;
  int d_head = 128;  ///< tile width: 32, 64, 96, 128, 192, 256, 512 or 576
  int B_r = 128;     ///< query rows per tile, 64 for each consumer warpgroup: 128 or 192
  int B_c = 128;     ///< keys per step: a multiple of 16 from 32 to 256
  int stages = 2;    ///< tiles of K, and of V, in shared memory: 2 to 4

  bool q_in_registers = false;  ///< read Q from shared memory once per tile, not per step
  bool pingpong = true;         ///< the warpgroups take turns at the tensor cores
  bool overlap = false;         ///< a warpgroup begins the softmax while its own P V still runs
  int cluster = 1;              ///< 2 multicasts K and V to two blocks, where the shape allows
  bool persistent = true;       ///< one block stays on each SM; else the hardware schedules tiles

  friend constexpr bool operator==(const HopperConfig&, const HopperConfig&) = default;
};

}  // namespace tileattn
