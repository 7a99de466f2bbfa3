// Barriers in shared memory, 8 bytes each. A phase ends when its arrivals, and the bytes that they
// announced, have all come.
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

}  // namespace tileattn::device::ptx
