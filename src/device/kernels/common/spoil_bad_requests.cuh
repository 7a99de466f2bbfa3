// Follows a forward kernel on a cache, in a call that has no decode kernel.
//
// Roles     Some blocks share the page table of each request. There is no shared memory or barrier.
#pragma once

#include "device/attention/request.cuh"

namespace tileattn::device {

template <Variant kVariant>
struct SpoilBadRequests {
  using Arguments = SpoilArguments;
  static constexpr int kThreads = PageCheck::kThreads;
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    spoil_if_bad<Element::bf16, kVariant>(arguments.problem, arguments.check);
    if (ptx::block_index() == 0) ptx::wait_for_earlier_kernels();
  }
};

}  // namespace tileattn::device
