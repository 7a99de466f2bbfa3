// Synchronisation by mbarriers, across a cluster, and by semaphores in global memory.
//
// An mbarrier is 8 bytes of shared memory. Its phase ends when its arrivals, and the bytes that
// they announced, have all come.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device::ptx {

/// A block's barrier must follow before anyone uses it.
__forceinline__ void init_mbarrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__forceinline__ void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Makes no branch, after which the compiler might take the warp for divergent.
__forceinline__ void arrive_if(bool condition, u32 barrier) {
  asm volatile(
      "{\n.reg .pred due;\nsetp.ne.b32 due, %1, 0;\n@due mbarrier.arrive.shared::cta.b64 _, "
      "[%0];\n}" ::"r"(barrier),
      "r"(int{condition})
      : "memory");
}

__forceinline__ void arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Waits until the phase of that parity has ended. For a new barrier, parity 1 has.
__forceinline__ void wait_for_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{\n.reg .pred ended;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// A barrier for all threads of the cluster. A block that is in no cluster is a cluster of one.
__forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/// Arrives at the mbarrier that the cluster's block `rank` has at this address. That block must not
/// have exited.
__forceinline__ void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile(
      "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

/// Adds one to a semaphore. Whoever sees that also sees what this thread wrote before.
__forceinline__ void signal(u32* count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
}

__forceinline__ void wait_for_signals(const u32* count, u32 least) {
  asm volatile(
      "{\n.reg .pred few;\n.reg .b32 seen;\nagain:\n"
      "ld.acquire.gpu.global.u32 seen, [%0];\nsetp.lt.u32 few, seen, %1;\n@few bra again;\n}" ::"l"(
          count),
      "r"(least)
      : "memory");
}

}  // namespace tileattn::device::ptx
