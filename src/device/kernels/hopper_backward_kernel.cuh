// What the three Hopper backward kernels have in common.
#pragma once

#include "device/kernels/hopper_roles.cuh"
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

/// The small parts end a kernel's shared memory. They begin with the jobs, and barriers follow.
template <class Job>
__forceinline__ Mailbox<Job> job_mailbox(int shared_bytes) {
  const u32 small_parts = ptx::shared_memory() + (shared_bytes - kSmallPartsBytes);
  return {small_parts, small_parts + Mailbox<Job>::kBytes};
}

}  // namespace tileattn::device::hopper
