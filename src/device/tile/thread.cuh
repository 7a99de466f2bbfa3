#pragma once

#include "device/ptx/kernel.cuh"
#include "device/ptx/warp.cuh"

namespace tileattn::device {

__forceinline__ u32 lane() { return static_cast<u32>(ptx::thread_index()) % 32; }

/// For code that runs rarely, whose addresses would otherwise take registers from a main loop.
__forceinline__ u32 lane_afresh() { return static_cast<u32>(ptx::thread_index_afresh()) % 32; }

/// The whole warp must ask at once. In return, what is derived from it costs no vector register.
__forceinline__ u32 warp() { return ptx::broadcast(static_cast<u32>(ptx::thread_index()) / 32); }

/// Gives each of kLanes neighbouring lanes the sum of their parts.
template <int kLanes>
__forceinline__ float sum_of_lanes(float part) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) part += ptx::shuffle_xor(part, bit);
  return part;
}

}  // namespace tileattn::device
