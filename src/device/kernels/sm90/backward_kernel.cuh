// What the three Hopper backward kernels have in common.
#pragma once

#include "device/attention/packing.cuh"
#include "device/kernels/sm90/roles.cuh"
#include "device/ptx/dependency.cuh"
#include "device/shared/hopper_backward_rules.hpp"
#include "device/tile/mailbox.cuh"

namespace tileattn::device::hopper {

template <int kConsumers>
struct BackwardKernel {
  using Arguments = HopperBackwardArguments;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kCtasPerSm = 1;

  /// Sets up the barriers of `Shared`, and then does as take_roles().
  template <class Shared, class Produce, class Consume>
  static __forceinline__ void start(Produce produce, Consume consume) {
    if (ptx::thread_index() == 0) Shared().initialise();
    ptx::sync_block();
    take_roles<kConsumers>(produce, consume);
  }
};

/// Calls f(index, used) on a warp's first lane for each tile that it takes from the counter. Even
/// the first comes from there, so that no job can wait for a block that has no SM.
template <Variant kVariant, class F>
__forceinline__ void take_tiles(const HopperBackwardArguments& arguments, F f) {
  // The other warps touch global memory only for a job, so this holds them back too.
  ptx::wait_for_earlier_kernels();
  ptx::let_later_kernels_start();
  const int used = used_sequences<kVariant>(arguments.problem.forward);
  if (lane() != 0) return;
  for (u32 index; (index = ptx::increment(arguments.tiles_taken)) < arguments.tiles;) {
    f(static_cast<int>(index), used);
  }
}

/// The small parts end a kernel's shared memory. They begin with the jobs, and barriers follow.
template <class Job>
__forceinline__ Mailbox<Job> job_mailbox(int shared_bytes) {
  const u32 small_parts = ptx::shared_memory() + (shared_bytes - kSmallPartsBytes);
  return {small_parts, small_parts + Mailbox<Job>::kBytes};
}

}  // namespace tileattn::device::hopper
