// Warp specialisation, as in all Hopper kernels: one warpgroup of producers gives up its registers
// to the consumer warpgroups.
#pragma once

#include "device/shared/hopper_backward_rules.hpp"
#include "device/tile/ring.cuh"

namespace tileattn::device::hopper {

/// Calls produce(warp) on each of the first four warps, and consume(warp) on the other warps, which
/// it counts from 0. Each consumer thread lends the producer kLent registers.
template <int kConsumers, int kLent = 0, class Produce, class Consume>
__forceinline__ void take_roles(Produce produce, Consume consume) {
  const int own_warp = static_cast<int>(warp());
  if (own_warp < 4) {
    ptx::shrink_registers_to<producer_registers(kConsumers) + kConsumers * kLent>();
    produce(own_warp);
  } else {
    ptx::grow_registers_to<consumer_registers(kConsumers) - kLent>();
    consume(own_warp - 4);
  }
}

/// The same in the kernels for wide heads, whose second consumer warpgroup needs all the registers
/// that a thread can have. ptxas keeps 26 of them from wgmma.
template <int kProducerRegisters, class Produce, class Score, class Add>
__forceinline__ void take_wide_roles(Produce produce, Score score, Add add) {
  constexpr int kAll = producer_registers(2) + 2 * consumer_registers(2);
  constexpr int kMost = 256;
  const int own_warp = static_cast<int>(warp());
  if (own_warp < 4) {
    ptx::shrink_registers_to<kProducerRegisters>();
    produce(own_warp);
  } else if (own_warp < 8) {
    ptx::grow_registers_to<kAll - kProducerRegisters - kMost>();
    score(own_warp - 4);
  } else {
    ptx::grow_registers_to<kMost>();
    add(own_warp - 8);
  }
}

template <int kConsumers>
struct BackwardKernel {
  using Arguments = HopperBackwardArguments;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kCtasPerSm = 1;

  /// Sets up the barriers of `Shared`, and then does as take_roles().
  template <class Shared, int kLent = 0, class Produce, class Consume>
  static __forceinline__ void start(Produce produce, Consume consume) {
    if (ptx::thread_index() == 0) Shared().initialise();
    ptx::sync_block();
    take_roles<kConsumers, kLent>(produce, consume);
  }
};

/// The small parts end a kernel's shared memory. The mailbox comes first, and barriers follow.
template <class WorkTile>
__forceinline__ Mailbox<WorkTile> work_mailbox(int shared_bytes) {
  const u32 small_parts = ptx::shared_memory() + (shared_bytes - kSmallPartsBytes);
  return {small_parts, small_parts + Mailbox<WorkTile>::kBytes};
}

}  // namespace tileattn::device::hopper
