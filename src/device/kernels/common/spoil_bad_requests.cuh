// Follows a forward kernel on a cache, in a call that has no combine kernel to do the same.
//
// Roles     A block has one request, and its warps share the page table. There is no shared memory
//           or barrier. They read the table while the forward kernel still runs.
#pragma once

#include "device/attention/request.cuh"

namespace tileattn::device {

template <Variant kVariant>
struct SpoilBadRequests {
  using Arguments = SpoilArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    ptx::let_later_kernels_start();
    ptx::fence_between_kernels();
    spoil_if_bad<Element::bf16, kVariant>(arguments.problem, arguments.heads, ptx::block_index(),
                                          used_sequences<kVariant>(arguments.problem), warp(),
                                          kThreads / 32);
    ptx::wait_for_earlier_kernels();
  }
};

}  // namespace tileattn::device
