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

  /// A ragged batch takes all but a block's first tile from the counter.
  static __forceinline__ void ragged(const Arguments& arguments, int used, Producer& producer) {
    for (u32 index = ptx::block_index(); index < arguments.tiles;) {
      start(Tile(arguments.problem, arguments.order[static_cast<int>(index)], kQueries, used),
            producer);
      // One number is drawn for each tile, which brings the counter round to 0.
      index = arguments.workers + ptx::increment(arguments.tiles_taken, arguments.tiles - 1);
    }
  }

  /// Even the first tile comes from the counter: a block may get its SM only when decoding is over.
  /// The whole warp must call this.
  static __forceinline__ void mixed(const Arguments& arguments, Producer& producer) {
    const TileOrder& order = arguments.order;
    const int used = used_sequences<kVariant>(arguments.problem);
    const int slots = Tile::count_slots(arguments.problem, used, order.blocks(), kQueries);
    const u32 tiles = slots * order.heads();
    while (tiles > 0) {
      const u32 index = ptx::broadcast(
          lane() == 0 ? ptx::increment(arguments.tiles_taken, tiles + arguments.workers - 1) : 0);
      if (index >= tiles) return;
      const Tile tile(arguments.problem, order.among_first(slots, static_cast<int>(index)),
                      kQueries, used);
      if (lane() == 0) start(tile, producer);
      producer.await_demand();
    }
  }

 private:
  static __forceinline__ void start(Tile tile, Producer& producer) {
    if (tile.is_empty()) return;
    tile.first_query -= Traits::spare_queries(tile.own_sequence);
    producer.start(tile, {tile.first_query, tile.first_query + kQueries});
  }
};

/// The backward kernels'. It calls f(index, used) on a warp's first lane for each tile. Even the
/// first comes from the counter, so that no work tile can wait for a block that has no SM.
template <Variant kVariant, class F>
__forceinline__ void schedule_backward(const HopperBackwardArguments& arguments, F f) {
  // The other warps touch global memory only for a work tile, so this holds them back too.
  const auto wait = [] {
    ptx::wait_for_earlier_kernels();
    ptx::let_later_kernels_start();
  };
  if (arguments.early_tiles > 0) {
    ptx::fence_between_kernels();
  } else {
    wait();
  }
  const int used = used_sequences<kVariant>(arguments.problem.forward);
  if (lane() != 0) return;
  while (true) {
    const u32 index = ptx::increment(arguments.tiles_taken);
    if (index >= arguments.early_tiles) wait();
    if (index >= arguments.tiles) return;
    f(static_cast<int>(index), used);
  }
}

}  // namespace tileattn::device::hopper
