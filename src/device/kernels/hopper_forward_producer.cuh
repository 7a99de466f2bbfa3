// The one thread that chooses a block's tiles, announces them and starts their copies.
#pragma once

#include "device/attention/paged_keys.cuh"
#include "device/kernels/hopper_forward_plan.cuh"
#include "device/ptx/dependency.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
class ForwardProducer {
  using Plan = ForwardPlan<kConfig, kVariant>;
  using Job = typename Plan::Job;
  using Tile = QueryTile<Plan::kElement, kVariant>;

 public:
  explicit __forceinline__ ForwardProducer(const HopperForwardArguments& arguments)
      : arguments_(arguments), q_(shared_.q(0)) {}

  __forceinline__ void run() {
    ptx::prefetch_map(arguments_.q);
    ptx::prefetch_map(arguments_.k);
    ptx::prefetch_map(arguments_.v);
    // The consumers touch global memory only for a job, so this holds them back too.
    ptx::wait_for_earlier_kernels();
    ptx::let_later_kernels_start();

    if constexpr (Plan::kIsDense) {
      follow_schedule();
    } else if constexpr (Plan::kSearchesRequests) {
      take_long_requests();
      if (lane() != 0) return;
    } else {
      take_tiles();
    }
    shared_.jobs.send(Job{});
    if (has_twin()) {  // whose consumers signal this block until they are done
      shared_.k.drain();
      shared_.v.drain();
    }
  }

 private:
  static constexpr int kQueries = Plan::kQueries;
  static constexpr int kKeys = Plan::kKeys;
  /// Whether the next Q has room while the consumers are still at the tile before.
  static constexpr bool kQIsEarly = q_stages(kConfig) > 1 || kConfig.q_in_registers;

  __forceinline__ void follow_schedule() {
    const u32 worker = ptx::block_index() / Plan::cluster_size(arguments_);
    arguments_.schedule.for_each_tile(worker, [&](TileIndex index) {
      const int blocks = has_twin() && arguments_.twins == Twins::blocks ? 2 : 1;
      const int first = index.block * blocks * kQueries - arguments_.spare_rows;
      if (has_twin() && blocks == 1) index.head = 2 * index.head + rank();
      Tile tile(arguments_.problem, index, kQueries);
      tile.first_query = first + (blocks == 2 ? rank() * kQueries : 0);
      start(tile, {first, first + blocks * kQueries});
    });
  }

  __forceinline__ void take_tiles() {
    for (u32 round = 0, index = ptx::block_index(); index < arguments_.tiles;) {
      start_ragged(Tile(arguments_.problem, arguments_.order[static_cast<int>(index)], kQueries));
      index = draw(++round, arguments_.tiles);
    }
  }

  __forceinline__ void take_long_requests() {
    const TileOrder& order = arguments_.order;
    const int slots = Tile::count_slots(arguments_.problem, order.blocks(), kQueries);
    const u32 tiles = slots * order.heads();
    for (u32 round = 0, index = ptx::block_index(); index < tiles; index = ptx::broadcast(index)) {
      const Tile tile(arguments_.problem, order.among_first(slots, static_cast<int>(index)),
                      kQueries);
      if (lane() != 0) continue;
      start_ragged(tile);
      index = draw(++round, tiles);
    }
  }

  /// One number is drawn for each tile, which brings the counter round to 0.
  [[nodiscard]] __forceinline__ u32 draw(u32 round, u32 tiles) const {
    return arguments_.tiles_taken != nullptr
               ? arguments_.workers + ptx::increment(arguments_.tiles_taken, tiles - 1)
               : job_in_round(round, ptx::block_index(), arguments_.workers);
  }

  __forceinline__ void start_ragged(Tile tile) {
    if (tile.is_empty()) return;
    tile.first_query -= Plan::template spare_rows<kQueries>(tile.own_sequence.queries);
    start(tile, {tile.first_query, tile.first_query + kQueries});
  }

  /// Twins visit the keys that any of the cluster's queries sees.
  __forceinline__ void start(const Tile& tile, Range cluster_queries) {
    const Sequence& sequence = tile.sequence(arguments_.problem);
    const Range queries{tile.first_query, tile.first_query + kQueries};
    const int first_key = -Plan::spare_keys(sequence.keys);
    Range blocks =
        blocks_meeting<kKeys>(sequence.seen_by_any<kVariant>(cluster_queries).from(first_key));
    // A tile that sees no key still visits one block, all masked, which keeps the steps in rhythm.
    if (blocks.begin >= blocks.end) blocks = {0, 1};
    int first_block = blocks.end - 1;
    if constexpr (Plan::kStartsAtDiagonal) {
      const i64 position = i64{cluster_queries.end - 1} + sequence.offset - first_key;
      first_block = static_cast<int>(clamp<i64>(position / kKeys, blocks.begin, first_block));
    }
    shared_.jobs.send(
        {first_block, blocks,
         blocks_within<kKeys>(sequence.seen_by_all<kVariant>(queries).from(first_key)), tile});

    const int kv_head = tile.kv_head(arguments_.problem);
    if constexpr (kQIsEarly) load_q(tile);
#pragma unroll 1
    for (int step = 0; step < blocks.end - blocks.begin; ++step) {
      int block = first_block - step;
      if (Plan::kStartsAtDiagonal && block < blocks.begin) block += blocks.end - blocks.begin;
      const Corner keys{0, first_key + block * kKeys, tile.first_key_row(), kv_head,
                        sample_of(tile)};
      load(shared_.k, arguments_.k, tile, keys, fetched_by(0));
      if (!kQIsEarly && step == 0) load_q(tile);
      load(shared_.v, arguments_.v, tile, keys, fetched_by(1));
    }
  }

  template <class Tiles>
  __forceinline__ void load(Tiles& tiles, const TensorMap& map, const Tile& tile, Corner keys,
                            Fetch fetch) const {
    if constexpr (kVariant.paged) {
      tiles.template gather<kPageRun>(map, [&](int first) {
        const auto [page, row] = find_key(arguments_.problem.pages, tile, keys.row + first);
        return Corner{0, row, 0, keys.head, page};
      });
    } else {
      tiles.load(map, keys, fetch);
    }
  }

  __forceinline__ void load_q(const Tile& tile) {
#pragma unroll
    for (int consumer = 0; consumer < Plan::kConsumers; ++consumer) {
      const Corner queries{0, tile.first_query + consumer * kWarpgroupRows, tile.first_query_row(),
                           tile.head, sample_of(tile)};
      shared_.q(consumer).in_step_with(q_).load(arguments_.q, queries, Fetch::once);
    }
    q_.advance();
  }

  static __forceinline__ int sample_of(const Tile& tile) { return Tile::kPacked ? 0 : tile.sample; }

  [[nodiscard]] __forceinline__ bool has_twin() const {
    return Plan::cluster_size(arguments_) == 2;
  }

  static __forceinline__ int rank() { return ptx::block_index() % 2; }

  [[nodiscard]] __forceinline__ Fetch fetched_by(int sender) const {
    if (!has_twin()) return Fetch::alone;
    return rank() == sender ? Fetch::for_both : Fetch::by_twin;
  }

  const HopperForwardArguments& arguments_;
  typename Plan::Shared shared_;
  typename Plan::QPipeline q_;  // the first consumer's; the others' keep step with it
};

}  // namespace tileattn::device::hopper
