// A kernel's entry point, a thread's place in the grid, and the order between kernels.
#pragma once

#include "device/shared/types.hpp"

/// Defines the entry point of a type with `Arguments`, `kThreads`, `kCtasPerSm` and `run`.
#define TILEATTN_KERNEL(name, Kernel)                                                \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kCtasPerSm) \
      name(const __grid_constant__ Kernel::Arguments arguments) {                    \
    Kernel::run(arguments);                                                          \
  }

namespace tileattn::device::ptx {

__forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }

/// The same, but read where it stands: nothing that follows from it is kept through a loop.
__forceinline__ int thread_index_afresh() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// The same for any number.
__forceinline__ int afresh(int number) {
  asm volatile("" : "+r"(number));
  return number;
}

__forceinline__ int block_index() { return static_cast<int>(blockIdx.x); }

/// The address of the block's dynamic shared memory, aligned to 1,024 bytes.
__forceinline__ u32 shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return static_cast<u32>(__cvta_generic_to_shared(dynamic_shared));
}

__forceinline__ void sync_block() { __syncthreads(); }

/// The same, and whether any thread of the block voted yes.
__forceinline__ bool any_thread(bool vote) { return __syncthreads_or(vote) != 0; }

/// sync_block() for warps that come to it in different code.
__forceinline__ void sync_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

/// With programmatic dependent launch, a kernel sets itself up while the one before it still runs.
/// Before Hopper the next two functions do nothing.
inline constexpr bool kHasDependentLaunch = __CUDA_ARCH__ >= 900;

/// A block must pass this before it touches global memory, but for peeks and prefetches.
__forceinline__ void wait_for_earlier_kernels() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__forceinline__ void let_later_kernels_start() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.launch_dependents;");
}

/// For two kernels that run side by side, of which the first has waited for both. What it wrote
/// before this fence, and before it let the second start, the second sees after this fence. The
/// second must still wait before it ends, so that its end means the end of both.
__forceinline__ void fence_between_kernels() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

}  // namespace tileattn::device::ptx
