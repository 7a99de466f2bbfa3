// The producer of the Hopper forward kernel: one thread that announces a block's work tiles and
// starts their copies. A cache comes in more TMA boxes than one thread can start, so there a thread
// of each other producer warp takes a part.
#pragma once

#include "device/attention/paged_keys.cuh"
#include "device/kernels/sm90/forward_traits.cuh"
#include "device/kernels/sm90/tile_scheduler.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
class ForwardProducer {
  using Traits = ForwardTraits<kConfig, kVariant>;
  using WorkTile = typename Traits::WorkTile;
  using Tile = typename Traits::Tile;
  using Scheduler = ForwardScheduler<Traits, kVariant, ForwardProducer>;
  friend Scheduler;

 public:
  __forceinline__ ForwardProducer(const HopperForwardArguments& arguments, int warp)
      : arguments_(arguments), warp_(warp), q_(shared_.q(0)) {}

  /// For a whole warp. Its other lanes leave once they have helped to read a packed batch's
  /// offsets.
  __forceinline__ void run() {
    if (!Tile::kPacked && lane() != 0) return;
    ptx::prefetch_map(arguments_.q);
    ptx::prefetch_map(arguments_.k);
    ptx::prefetch_map(arguments_.v);
    // The consumers touch global memory only for a work tile, so this holds them back too.
    if constexpr (Traits::kJoinsDecode) {
      ptx::fence_between_kernels();
    } else {
      ptx::wait_for_earlier_kernels();
    }
    ptx::let_later_kernels_start();

    if constexpr (Traits::kIsDense) {
      Scheduler::dense(arguments_, *this);
    } else if constexpr (Traits::kJoinsDecode) {
      Scheduler::beside_decode(arguments_, *this);
      if (lane() != 0) return;
    } else {
      const int used = used_sequences<kVariant>(arguments_.problem);
      if (lane() != 0) return;
      Scheduler::ragged(arguments_, used, *this);
    }
    shared_.mailbox.send(WorkTile{});
    // An empty work tile makes the consumers finish theirs, and a second in a row ends them.
    if constexpr (Traits::kRetries) {
      shared_.retries.settle_all([&](const WorkTile& work) { launch(work); });
      shared_.mailbox.send(WorkTile{});
      shared_.mailbox.send(WorkTile{});
    }
    if (Traits::kJoinsDecode && ptx::block_index() == 0) ptx::wait_for_earlier_kernels();
    if (multicasts()) {  // The peer's consumers signal this block until they are done.
      shared_.k.drain();
      shared_.v.drain();
    }
  }

  __forceinline__ void help() {
    for (WorkTile work; (work = shared_.mailbox.receive()).exists();) gather_blocks(work);
  }

 private:
  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kKeys = Traits::kKeys;
  /// Whether the next Q has room while the consumers are still at the tile before.
  static constexpr bool kPrefetchesQ = q_stages(kConfig) > 1 || kConfig.q_in_registers;

  __forceinline__ void start(const Tile& tile, Range cluster_queries) {
    const Sequence& sequence = tile.sequence(arguments_.problem);
    const Range queries{tile.first_query, tile.first_query + kQueries};
    const auto walk =
        Traits::Walk::over(sequence, queries, cluster_queries, -Traits::spare_keys(sequence));
    const WorkTile work{walk, tile};
    if constexpr (Traits::kRetries) shared_.retries.add(work);
    launch(work);
    if constexpr (Traits::kRetries) shared_.retries.settle([&](auto& again) { launch(again); });
  }

  /// A tile with few keys has fewer splits than it might.
  __forceinline__ void start_split(const Tile& tile, int split) {
    const Folding& folding = arguments_.folding;
    const Range queries{tile.first_query, tile.first_query + folding.queries()};
    const auto walk = Traits::Walk::over(tile.own_sequence, queries, queries,
                                         -Traits::spare_keys(tile.own_sequence));
    const int splits =
        min_of(1 + folding.split_blocks.divide(walk.blocks.end - walk.blocks.begin - 1).quotient,
               folding.most_splits.value());
    if (split < splits) launch({walk.split(split, splits), tile, 0, split, splits});
  }

  __forceinline__ void launch(const WorkTile& work) {
    shared_.mailbox.send(work);
    if constexpr (kVariant.paged) return gather_blocks(work);

    const Tile& tile = work.tile;
    if constexpr (kPrefetchesQ) load_q(tile);
    work.for_each_block([&](int block) {
      const Corner keys = corner_of_keys(arguments_.problem, tile, work.first_key(block));
      shared_.k.load(arguments_.k, keys, fetched_by(0));
      if (!kPrefetchesQ && block == work.first_block) load_q(tile);
      shared_.v.load(arguments_.v, keys, fetched_by(1));
    });
  }

  /// The first warp has the most else to do, and so gets the fewest runs of keys.
  __forceinline__ void gather_blocks(const WorkTile& work) {
    constexpr int kRowStep = Traits::kLoaders * kPageRun;
    const int first_row = (Traits::kLoaders - 1 - warp_) * kPageRun;
    const int kv_head = work.tile.kv_head(arguments_.problem);
    if (kPrefetchesQ && warp_ == 0) load_q(work.tile);
#pragma unroll 1
    for (int block = work.first_block; block >= work.blocks.begin; --block) {
      Corner runs[ceil_div(kKeys, kRowStep)];
#pragma unroll
      for (int n = 0; n < ceil_div(kKeys, kRowStep); ++n) {
        const int row = first_row + n * kRowStep;
        const auto place = row < kKeys ? find_keys<kPageRun>(arguments_.problem.pages, work.tile,
                                                             block * kKeys + row)
                                       : PlaceInCache{};
        runs[n] = {0, place.row, 0, kv_head, place.page};
      }
      shared_.k.template gather<kPageRun, kRowStep>(arguments_.k, first_row, runs);
      if (!kPrefetchesQ && warp_ == 0 && block == work.first_block) load_q(work.tile);
      shared_.v.template gather<kPageRun, kRowStep>(arguments_.v, first_row, runs);
    }
  }

  __forceinline__ void load_q(const Tile& tile) {
#pragma unroll
    for (int consumer = 0; consumer < Traits::kConsumers; ++consumer) {
      auto q = shared_.q(consumer).in_step_with(q_);
      const auto corner = [&](int query, int head) {
        return Corner{0, tile.first_query + query, tile.first_query_row(), tile.head + head,
                      tile.batch_entry()};
      };
      if constexpr (kVariant.folded) {  // a box for each warp
        Corner boxes[4];
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          boxes[n] = corner(arguments_.folding.query_of(4 * consumer + n),
                            arguments_.folding.head_of(4 * consumer + n));
        }
        q.template gather<16, 16>(arguments_.q, 0, boxes);
      } else {
        q.load(arguments_.q, corner(consumer * kWarpgroupRows, 0), Fetch::once);
      }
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
  int warp_;
  typename Traits::Shared shared_;
  typename Traits::QPipeline q_;  // the first consumer's; the others' keep step with it
};

}  // namespace tileattn::device::hopper
