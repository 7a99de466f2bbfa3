// Memory would stand still while the producer finds the first work tile of a latent decode. So a
// warpgroup meanwhile brings keys into the L2, from where KV splits are likely to begin. A wrong
// guess loses little: the keys that stream past leave the L2 before these.
#pragma once

#include "device/attention/request.cuh"
#include "device/shared/hopper_rules.hpp"

namespace tileattn::device::hopper::wide {

/// Earlier kernels may still be writing the lengths and the page table.
template <Element kElement, Variant kVariant>
__forceinline__ void prefetch_keys(const HopperForwardArguments& arguments) {
  constexpr Variant kGuess = with_any_window({.batching = Batching::ranged,
                                              .paged = true,
                                              .left_padded = kVariant.left_padded,
                                              .peeks = true});
  constexpr int kKeys = kWarpgroupRows;
  constexpr int kLineBytes = 128;
  const ForwardProblem& problem = arguments.problem;
  const int parts = arguments.prefetched_parts;
  if (parts == 0 || ptx::block_index() / parts >= problem.ragged.batch_size) return;
  const Request<kElement, kGuess> request(problem, ptx::block_index() / parts, 0);
  const Range blocks = request.template blocks<kKeys>();
  const int skipped = ptx::block_index() % parts * ceil_div(blocks.end - blocks.begin, parts);
  const int key = (blocks.end - skipped) * kKeys - 1 - ptx::thread_index() % kWarpgroupThreads;
  const auto [page, row] = find_keys(problem.pages, request, key, key >= 0 ? 1 : 0);
  if (page < 0) return;
  const ScatteredCache& cache = arguments.scattered;
  const char* const first = cache.k.data + cache.k.offset(cache.number_of(page, row));
#pragma unroll 1
  for (int byte = 0; byte < bytes_of(kVariant.kv_element(kElement), problem.dim);
       byte += kLineBytes)
    ptx::prefetch_global(first + byte);
}

}  // namespace tileattn::device::hopper::wide
