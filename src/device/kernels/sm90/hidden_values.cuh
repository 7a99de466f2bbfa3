// A sequence's first and last box of V may hold anything beside the visible keys, and P = 0 would
// not cancel a NaN. So the consumers of the Hopper forward clear those rows together.
#pragma once

#include "device/kernels/sm90/forward_traits.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
class HiddenValues {
  using Traits = ForwardTraits<kConfig, kVariant>;
  using WorkTile = typename Traits::WorkTile;
  using Shared = typename Traits::Shared;

 public:
  /// Before the P V of the work tile's first block. `warp` counts among the consumers.
  static __forceinline__ void clear_first(const WorkTile& work, const Shared& shared, int warp) {
    if constexpr (kIsNeeded) {
      const int end = work.visible_in(work.first_block()).end;
      clear({end, round_up(end, kBoxKeys)}, shared, warp);
    }
  }

  static __forceinline__ void clear_last(const WorkTile& work, const Shared& shared, int warp) {
    if constexpr (kIsNeeded) {
      const int begin = work.visible_in(work.last_block()).begin;
      clear({begin / kBoxKeys * kBoxKeys, begin}, shared, warp);
    }
  }

 private:
  /// The warps that transpose e4m3 values clear them on the way.
  static constexpr bool kIsNeeded = Traits::kClearsValues && !Traits::kIsFp8;
  static constexpr int kBoxKeys = kVariant.paged ? kPageRun : Traits::kKeys;

  static __forceinline__ void clear(Range rows, const Shared& shared, int warp) {
    if (rows.begin == rows.end) return;
    constexpr int kThreads = Traits::kConsumers * kWarpgroupThreads;
    constexpr int kChunkColumns = chunk_elements(Traits::kElement);
    constexpr int kRowChunks = Traits::kValueDim / kChunkColumns;
    const auto v = shared.v.acquire();
    for (int chunk = rows.begin * kRowChunks + 32 * warp + static_cast<int>(lane_afresh());
         chunk < rows.end * kRowChunks; chunk += kThreads) {
      ptx::store_shared(v.cursor(chunk / kRowChunks, chunk % kRowChunks * kChunkColumns).at(0, 0),
                        Chunk{});
    }
    ptx::fence_shared_for_async();
    ptx::sync_named(1 + Traits::kConsumers, kThreads);
  }
};

}  // namespace tileattn::device::hopper
