// Copies of a run of bytes that one thread starts. Addresses and sizes are multiples of 16.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device::ptx {

/// The bytes count towards `barrier`.
__forceinline__ void load_bulk(u32 to, const char* from, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

__forceinline__ void store_bulk(char* to, u32 from, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

/// Adds floats, each atomically.
__forceinline__ void add_bulk(char* to, u32 from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

/// Waits until this thread's stores and additions have read their shared memory.
__forceinline__ void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Waits until they have also written global memory.
__forceinline__ void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/// Must follow a thread's plain stores to shared memory, before a copy or a wgmma may touch it.
__forceinline__ void fence_shared_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Orders bulk copies in global memory with this thread's signals and waits.
__forceinline__ void fence_global_for_async() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace tileattn::device::ptx
