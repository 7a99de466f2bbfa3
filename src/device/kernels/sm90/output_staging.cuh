// What a consumer warp of the Hopper forward does with its own part of shared memory. Its output
// leaves through that, and until then it may hold the merge of its batch-invariant segments.
#pragma once

#include "device/attention/epilogue.cuh"
#include "device/attention/segments.cuh"
#include "device/kernels/sm90/forward_traits.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
struct OutputStaging {
  using Traits = ForwardTraits<kConfig, kVariant>;
  using Output = Accumulator<16, Traits::kValueDim>;
  using SegmentStorage = typename LocalSegments<Output>::Storage;

  /// Waits until the last tile's store has read it.
  static __forceinline__ void reclaim() {
    if constexpr (Traits::kStoresByTma) ptx::wait_for_bulk_reads();
    ptx::sync_warp();
  }

  /// Before the warp exits.
  static __forceinline__ void finish() {
    if constexpr (Traits::kStoresByTma) ptx::wait_for_bulk_writes();
  }

  /// `storage` serves if shared memory has no room.
  [[nodiscard]] __forceinline__ auto place_of_segments(SegmentStorage& storage) const {
    if constexpr (Traits::kShared.output == SharedPlan::segments) {
      return SharedSegments<Output>{shared.staging(warp).address, shared.segment_states(warp)};
    } else {
      return LocalSegments<Output>(storage);
    }
  }

  /// Like write_output(). TMA spares the warp the wait for its loads and their addresses.
  template <class Rows>
  __forceinline__ void write(const Output& output, const typename Traits::Tile& tile,
                             int first_query, Rows rows, Below columns, u32 own) const {
    const auto staging = shared.staging(warp);
    if constexpr (Traits::kStoresByTma) {
      if (arguments.has_out_map) [[likely]] {
        reclaim();
        store_rounded(staging, output, 0);
        ptx::fence_shared_for_async();
        ptx::sync_warp();
        if (own == 0 && first_query >= 0)
          store_tile(arguments.out, {0, first_query, 0, tile.head, tile.batch}, staging);
        return;
      }
    }
    write_output(output, staging, arguments.problem, tile, first_query, rows, columns, 0, own);
  }

  const HopperForwardArguments& arguments;
  const typename Traits::Shared& shared;
  int warp;
};

}  // namespace tileattn::device::hopper
