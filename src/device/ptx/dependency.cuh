// A kernel that is launched to start early may set itself up while the one before it still runs.
// On GPUs before Hopper these do nothing.
#pragma once

namespace tileattn::device::ptx {

inline constexpr bool kMayStartEarly = __CUDA_ARCH__ >= 900;

/// A block must pass this before it touches global memory, but for peeks and prefetches.
__forceinline__ void wait_for_earlier_kernels() {
  if constexpr (kMayStartEarly) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__forceinline__ void let_later_kernels_start() {
  if constexpr (kMayStartEarly) asm volatile("griddepcontrol.launch_dependents;");
}

/// For two kernels that run side by side, of which the first has waited for both. What it wrote
/// before this fence, and before it let the second start, the second sees after this fence. The
/// second must still wait before it ends, so that its end means the end of both.
__forceinline__ void fence_between_kernels() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

}  // namespace tileattn::device::ptx
