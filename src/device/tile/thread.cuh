#pragma once

#include "device/ptx/kernel.cuh"
#include "device/ptx/warp.cuh"

namespace tileattn::device {

__forceinline__ u32 lane() { return static_cast<u32>(ptx::thread_index()) % 32; }

/// For code that runs rarely, whose addresses would otherwise take registers from a main loop.
__forceinline__ u32 lane_afresh() { return static_cast<u32>(ptx::thread_index_afresh()) % 32; }

/// The whole warp must ask at once. In return, what is derived from it costs no vector register.
__forceinline__ u32 warp() { return ptx::broadcast(static_cast<u32>(ptx::thread_index()) / 32); }

}  // namespace tileattn::device
