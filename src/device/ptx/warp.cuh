// Exchanges within a warp. All 32 lanes must take part.
#pragma once

namespace tileattn::device::ptx {

inline constexpr unsigned kAllLanes = 0xffffffff;

__forceinline__ void sync_warp() { __syncwarp(); }

/// The value of the lane whose number differs from this one's in `lane_bits`.
__forceinline__ float shuffle_xor(float value, int lane_bits) {
  return __shfl_xor_sync(kAllLanes, value, lane_bits);
}

/// One lane's value. It also tells the compiler that all lanes agree.
__forceinline__ unsigned broadcast(unsigned value, int from_lane = 0) {
  return __shfl_sync(kAllLanes, value, from_lane);
}

__forceinline__ bool any_lane(bool vote) { return __any_sync(kAllLanes, vote) != 0; }

}  // namespace tileattn::device::ptx
