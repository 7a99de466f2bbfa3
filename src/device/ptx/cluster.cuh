// Neighbouring blocks that run at the same time and reach each other's shared memory. A block that
// is launched in no cluster is a cluster of one.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device::ptx {

/// A barrier for all threads of the cluster.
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

}  // namespace tileattn::device::ptx
