// What the producer of the Hopper forward kernel loads itself: Q and, unless the kernel has loader
// warps, K and V.
#pragma once

#include "device/kernels/sm90/forward_traits.cuh"
#include "device/kernels/sm90/tile_scheduler.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
class ProducerLoads {
  using Traits = ForwardTraits<kConfig, kVariant>;

 public:
  explicit __forceinline__ ProducerLoads(const HopperForwardArguments& arguments)
      : arguments_(arguments), q_(shared_.q(0)) {}

  __forceinline__ void start(const typename Traits::WorkTile& work) {
    const auto& tile = work.tile;
    if constexpr (Traits::kLoaders > 0) return load_q(tile);
    if constexpr (kPrefetchesQ) load_q(tile);
    work.for_each_block([&](int block) {
      const Corner keys = corner_of_keys(arguments_.problem, tile, work.first_key(block));
      shared_.k.load(arguments_.k, keys, fetched_by(0));
      if (!kPrefetchesQ && block == work.first_block()) load_q(tile);
      shared_.v.load(arguments_.v, keys, fetched_by(1));
    });
  }

  /// The peer's consumers signal this block until they are done.
  __forceinline__ void finish() {
    if (!multicasts()) return;
    shared_.k.drain();
    shared_.v.drain();
  }

 private:
  /// Whether the next Q has room while the consumers are still at the tile before.
  static constexpr bool kPrefetchesQ = Traits::kShared.q_stages > 1 || kConfig.q_in_registers;

  __forceinline__ void load_q(const typename Traits::Tile& tile) {
    const u32 bytes = kVariant.folded
                          ? bytes_of(Traits::kOperand, Traits::kDim) * arguments_.folding.rows()
                          : Traits::QLayout::kBytes;
#pragma unroll
    for (int ring = 0; ring < Traits::kQRings; ++ring) {
      const Corner corner{0, tile.first_query + ring * kWarpgroupRows, tile.first_query_row(),
                          tile.head, tile.batch_entry()};
      // The KV splits of a tile all want its Q.
      shared_.q(ring).in_step_with(q_).load(arguments_.q, corner,
                                            kVariant.folded ? Fetch::alone : Fetch::once, bytes);
    }
    q_.advance();
  }

  [[nodiscard]] __forceinline__ bool multicasts() const {
    return Traits::cluster_size(arguments_) == 2;
  }

  [[nodiscard]] __forceinline__ Fetch fetched_by(int sender) const {
    if (!multicasts()) return Fetch::alone;
    return cluster_rank() == sender ? Fetch::multicast : Fetch::by_peer;
  }

  const HopperForwardArguments& arguments_;
  typename Traits::Shared shared_;
  typename Traits::QPipeline q_;  // the first ring; any others keep step with it
};

}  // namespace tileattn::device::hopper
