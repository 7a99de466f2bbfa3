// How the producers of the persistent Hopper kernels get their tiles. The orders themselves are in
// device/shared/tile_scheduler.hpp.
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/shared/hopper_backward_rules.hpp"

namespace tileattn::device::hopper {

__forceinline__ int cluster_rank() { return ptx::block_index() % 2; }

/// The forward kernel's. It calls producer.start(tile, its cluster's queries) on a warp's first
/// lane.
template <class Traits, Variant kVariant, class Producer>
struct ForwardScheduler {
  using Arguments = HopperForwardArguments;
  using Tile = typename Traits::Tile;
  static constexpr int kQueries = Traits::kQueries;

  /// A dense batch is assigned statically.
  static __forceinline__ void dense(const Arguments& arguments, Producer& producer) {
    const u32 worker = ptx::block_index() / Traits::cluster_size(arguments);
    arguments.schedule.for_each_tile(worker, [&](TileIndex index) {
      const int blocks =
          Traits::cluster_size(arguments) == 2 && arguments.multicast == Multicast::blocks ? 2 : 1;
      const int first = index.block * blocks * kQueries - arguments.spare_rows;
      if (Traits::cluster_size(arguments) == 2 && blocks == 1)
        index.head = 2 * index.head + cluster_rank();
      Tile tile(arguments.problem, index, kQueries);
      tile.first_query = first + (blocks == 2 ? cluster_rank() * kQueries : 0);
      producer.start(tile, {first, first + blocks * kQueries});
    });
  }

  /// A ragged batch takes all but a block's first tile from a counter, if there is one.
  static __forceinline__ void ragged(const Arguments& arguments, int used, Producer& producer) {
    const u32 worker = ptx::block_index();
    for (u32 round = 0, index = worker; index < arguments.tiles;) {
      if constexpr (kVariant.folded) {
        start_folded(arguments, static_cast<int>(index), used, producer);
      } else {
        start(Tile(arguments.problem, arguments.order[static_cast<int>(index)], kQueries, used),
              producer);
      }
      // One number is drawn for each tile, which brings the counter round to 0.
      index = arguments.tiles_taken != nullptr
                  ? arguments.workers + ptx::increment(arguments.tiles_taken, arguments.tiles - 1)
                  : item_in_round(++round, worker, arguments.workers);
    }
  }

  /// Even the first tile comes from the counter: a block may get its SM only when decoding is over.
  /// The whole warp must call this.
  static __forceinline__ void beside_decode(const Arguments& arguments, Producer& producer) {
    const TileOrder& order = arguments.order;
    const int used = used_sequences<kVariant>(arguments.problem);
    const int slots = Tile::count_slots(arguments.problem, used, order.blocks(), kQueries);
    while (slots > 0) {
      const auto index =
          static_cast<int>(ptx::broadcast(lane() == 0 ? ptx::increment(arguments.tiles_taken) : 0));
      if (index >= slots * order.heads()) return;
      const Tile tile(arguments.problem, order.among_first(slots, index), kQueries, used);
      if (lane() == 0) start(tile, producer);
    }
  }

 private:
  static __forceinline__ void start(Tile tile, Producer& producer) {
    if (tile.is_empty()) return;
    tile.first_query -= Traits::template spare_rows<kQueries>(tile.own_sequence.queries);
    producer.start(tile, {tile.first_query, tile.first_query + kQueries});
  }

  /// The order's heads count the tiles of each group, and each tile has most_splits indices.
  static __forceinline__ void start_folded(const Arguments& arguments, int index, int used,
                                           Producer& producer) {
    const Folding& folding = arguments.folding;
    const auto [number, split] = folding.most_splits.divide(index);
    TileIndex place = arguments.order[number];
    const auto [kv_head, in_group] = folding.group_tiles.divide(place.head);
    place.head =
        kv_head * arguments.problem.group.value() + in_group * folding.head_of(kQueries / 16);
    Tile tile(arguments.problem, place, folding.queries(), used);
    if (tile.is_empty()) return;
    tile.first_query -= -tile.own_sequence.queries & (folding.queries() - 1);
    producer.start_split(tile, split);
  }
};

/// The backward kernels'. It calls f(index, used) on a warp's first lane for each tile. Even the
/// first comes from the counter, so that no work tile can wait for a block that has no SM.
template <Variant kVariant, class F>
__forceinline__ void schedule_backward(const HopperBackwardArguments& arguments, F f) {
  // The other warps touch global memory only for a work tile, so this holds them back too.
  ptx::wait_for_earlier_kernels();
  ptx::let_later_kernels_start();
  const int used = used_sequences<kVariant>(arguments.problem.forward);
  if (lane() != 0) return;
  for (u32 index; (index = ptx::increment(arguments.tiles_taken)) < arguments.tiles;) {
    f(static_cast<int>(index), used);
  }
}

}  // namespace tileattn::device::hopper
