// A count in global memory by which blocks wait for each other's writes.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device::ptx {

/// Adds one. Who sees that also sees what this thread wrote before.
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
