// A kernel that is launched to start early may set itself up while the one before it still runs.
// On cards before Hopper these do nothing.
#pragma once

namespace tileattn::device::ptx {

/// A block must pass this before it touches global memory.
__forceinline__ void wait_for_earlier_kernels() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__forceinline__ void let_later_kernels_start() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace tileattn::device::ptx
