// The producer of the Hopper forward kernel: one thread that announces a block's work tiles and
// starts the copies of Q. Unless the kernel has loader warps, it starts those of K and V too.
#pragma once

#include "device/kernels/sm90/folded_scheduler.cuh"
#include "device/kernels/sm90/forward_traits.cuh"
#include "device/kernels/sm90/tile_scheduler.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
class ForwardProducer {
  using Traits = ForwardTraits<kConfig, kVariant>;
  using WorkTile = typename Traits::WorkTile;
  using Tile = typename Traits::Tile;
  using Scheduler = ForwardScheduler<Traits, kVariant, ForwardProducer>;
  using Folded = FoldedScheduler<Traits, kVariant, ForwardProducer>;
  friend Scheduler;
  friend Folded;

 public:
  explicit __forceinline__ ForwardProducer(const HopperForwardArguments& arguments)
      : arguments_(arguments), q_(shared_.q(0)) {}

  /// For a whole warp. Its other lanes leave once the scheduler has no use for them.
  __forceinline__ void run() {
    if (!Tile::kPacked && !kVariant.folded && lane() != 0) return;
    ptx::prefetch_map(arguments_.q);
    if constexpr (!kVariant.scattered) {
      ptx::prefetch_map(arguments_.k);
      ptx::prefetch_map(arguments_.v);
    }
    if (!schedules_early()) follow_earlier_kernels();

    if constexpr (Traits::kIsDense) {
      Scheduler::dense(arguments_, *this);
    } else if constexpr (kVariant.folded) {
      Folded(arguments_, used_sequences<kVariant>(arguments_.problem)).run(*this);
      if (lane() != 0) return;
    } else if constexpr (Traits::kIsMixed) {
      Scheduler::mixed(arguments_, *this);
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
    if (Traits::kIsMixed && ptx::block_index() == 0) ptx::wait_for_earlier_kernels();
    if (multicasts()) {  // The peer's consumers signal this block until they are done.
      shared_.k.drain();
      shared_.v.drain();
    }
  }

 private:
  static constexpr int kQueries = Traits::kQueries;
  static constexpr bool kSchedulesByWarp = kVariant.folded || Traits::kIsMixed;
  /// Whether the next Q has room while the consumers are still at the tile before.
  static constexpr bool kPrefetchesQ = Traits::kShared.q_stages > 1 || kConfig.q_in_registers;

  /// Whether the first folded tile is found while earlier kernels still run: it needs no lengths.
  [[nodiscard]] __forceinline__ bool schedules_early() const {
    const Raggedness& ragged = arguments_.problem.ragged;
    return kVariant.folded && !Tile::kPacked && !kVariant.paged &&
           ragged.key_starts.data == nullptr && ragged.offsets.data == nullptr;
  }

  /// The other warps touch global memory only for a work tile, so this holds them back too.
  __forceinline__ void follow_earlier_kernels() const {
    if (Traits::joins_decode(arguments_.problem)) {
      ptx::fence_between_kernels();
    } else {
      ptx::wait_for_earlier_kernels();
    }
    ptx::let_later_kernels_start();
  }

  /// The folded scheduler calls this each time that it is about to touch global memory.
  __forceinline__ void wait_if_early() const {
    if (schedules_early()) follow_earlier_kernels();
  }

  __forceinline__ void start(const Tile& tile, Range cluster_queries) {
    const Sequence& sequence = tile.sequence(arguments_.problem);
    const Range queries{tile.first_query, tile.first_query + kQueries};
    const auto walk =
        Traits::Walk::over(sequence, queries, cluster_queries, -Traits::spare_keys(sequence));
    start({walk, tile});
  }

  __forceinline__ void start(const WorkTile& work) {
    if constexpr (Traits::kRetries) shared_.retries.add(work);
    launch(work);
    if constexpr (Traits::kRetries) shared_.retries.settle([&](auto& again) { launch(again); });
  }

  __forceinline__ void launch(const WorkTile& work) {
    shared_.mailbox.send(work);
    const Tile& tile = work.tile;
    if constexpr (Traits::kLoaders > 0) {
      load_q(tile);
      has_started_ = true;
      if constexpr (!kSchedulesByWarp) await_demand();
      return;
    }

    if constexpr (kPrefetchesQ) load_q(tile);
    work.for_each_block([&](int block) {
      const Corner keys = corner_of_keys(arguments_.problem, tile, work.first_key(block));
      shared_.k.load(arguments_.k, keys, fetched_by(0));
      if (!kPrefetchesQ && block == work.first_block()) load_q(tile);
      shared_.v.load(arguments_.v, keys, fetched_by(1));
    });
  }

  /// After start(): waits until the loaders want the next work tile. A scheduler that keeps its
  /// whole warp calls this itself, since a lone lane would spin and take issue slots from
  /// consumers.
  __forceinline__ void await_demand() {
    if constexpr (Traits::kLoaders > 0) {
      if (kSchedulesByWarp ? !ptx::any_lane(has_started_) : !has_started_) return;
      static_cast<void>(shared_.demand.acquire());
      shared_.demand.advance();
      has_started_ = false;
    }
  }

  __forceinline__ void load_q(const Tile& tile) {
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
  bool has_started_ = false;
};

}  // namespace tileattn::device::hopper
