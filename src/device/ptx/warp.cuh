// Exchanges within a warp, and warp specialisation. All 32 lanes must take part.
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

__forceinline__ int sum_of_lanes(int own) { return __reduce_add_sync(kAllLanes, own); }
__forceinline__ int min_of_lanes(int own) { return __reduce_min_sync(kAllLanes, own); }
__forceinline__ int max_of_lanes(int own) { return __reduce_max_sync(kAllLanes, own); }

/// Barrier `id`, from 1 to 15, opens when `threads` have come. This waits for it.
__forceinline__ void sync_named(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// The same, and whether any of those threads voted yes.
__forceinline__ bool any_named(int id, int threads, bool vote) {
  int any;
  asm volatile(
      "{\n.reg .pred own, any;\nsetp.ne.b32 own, %3, 0;\nbar.red.or.pred any, %1, %2, own;\n"
      "selp.b32 %0, 1, 0, any;\n}"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(int{vote})
      : "memory");
  return any != 0;
}

/// Counts as having come, but goes on at once.
__forceinline__ void arrive_named(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kRegisters>
__forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Waits until other warps have given up enough.
template <int kRegisters>
__forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace tileattn::device::ptx
