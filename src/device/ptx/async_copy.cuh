// cp.async: 16 bytes from global to shared memory, past the registers and the L1.
#pragma once

#include "device/shared/element.hpp"

namespace tileattn::device::ptx {

__forceinline__ void copy_async(u32 to, const char* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

/// Unless `exists`, reads nothing and writes zeros.
__forceinline__ void copy_async_or_zero(u32 to, const char* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? kChunkBytes : 0)
               : "memory");
}

/// The same for bytes that nobody reads again: they are the first to leave the L2. The block must
/// be in no cluster.
///
/// ptxas 13.0 makes an illegal instruction of a cache hint if it moves part of the shared address
/// into a uniform register. The mask, which changes nothing, keeps it from that.
__forceinline__ void copy_once_or_zero(u32 to, const char* from, bool exists) {
  asm volatile(
      "{\n.reg .b64 policy;\n.reg .b32 whole;\nand.b32 whole, %0, 0xffffff;\n"
      "createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [whole], [%1], 16, %2, policy;\n}" ::"r"(
          to),
      "l"(from), "r"(exists ? kChunkBytes : 0)
      : "memory");
}

/// copy_async_or_zero() for 4 bytes, which pass through the L1.
__forceinline__ void copy_word_or_zero(u32 to, const char* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 4 : 0)
               : "memory");
}

/// Closes the group of the copies that this thread has started since the last commit.
__forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Arrives at an mbarrier once all copies that this thread has started have landed. A wgmma may
/// then read them. The ISA does not say that it needs no proxy fence, but nothing is left in
/// flight, and a fence between the GEMMs would cost far more than the copies.
__forceinline__ void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Waits for this thread's groups, all but the newest `kPending`.
template <int kPending>
__forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace tileattn::device::ptx
