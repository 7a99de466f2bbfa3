// wgmma cannot transpose 8-bit operands. So in the FP8 forward, one or two warps take each tile of
// V from the ring in which it arrives to a ring of its transposes.
#pragma once

#include "device/kernels/sm90/forward_traits.cuh"
#include "device/tile/copy.cuh"
#include "device/tile/fp8_operands.cuh"

namespace tileattn::device::hopper {

/// For a whole warp. `rank` counts among the transposers.
template <auto kConfig, Variant kVariant>
__forceinline__ void transpose_values(const HopperForwardArguments& arguments, int rank) {
  using Traits = ForwardTraits<kConfig, kVariant>;
  typename Traits::Shared shared;
  for (typename Traits::WorkTile work; (work = shared.mailbox.receive()).exists();) {
    work.for_each_block([&](int block) {
      // The first and the last box may hold anything beside the visible keys.
      const auto kept = [&] {
        if constexpr (Traits::kClearsValues) {
          return work.tile.own_sequence.template visible<kVariant>().from(work.first_key(block));
        } else {
          return Whole{};
        }
      }();
      const auto from = shared.v.acquire();
      const auto to = shared.transposed_v.reserve();
#pragma unroll 1
      for (int row = 16 * rank; row < Traits::kKeys; row += 16 * Traits::kTransposers)
        transpose_rows(from, to, row, kept, lane());
      shared.transposed_v.publish();
      shared.v.release_in_cluster(Traits::cluster_size(arguments));
      shared.v.advance();
    });
  }
}

}  // namespace tileattn::device::hopper
