// The producer of the Hopper forward kernels: one thread that announces a block's work tiles. Its
// `Loads` start whatever copies the kernel does not leave to loader warps.
#pragma once

#include "device/kernels/sm90/folded_scheduler.cuh"
#include "device/kernels/sm90/forward_work.cuh"
#include "device/kernels/sm90/tile_scheduler.cuh"

namespace tileattn::device::hopper {

struct LeftToLoaders {
  explicit __forceinline__ LeftToLoaders(const HopperForwardArguments& /*arguments*/) {}
  __forceinline__ void start(const auto& /*work*/) const {}
  __forceinline__ void finish() const {}
};

template <class Traits, Variant kVariant, class Loads>
class ForwardProducer {
  using WorkTile = typename Traits::WorkTile;
  using Tile = typename Traits::Tile;
  using Scheduler = ForwardScheduler<Traits, kVariant, ForwardProducer>;
  using Folded = FoldedScheduler<Traits, kVariant, ForwardProducer>;
  friend Scheduler;
  friend Folded;

 public:
  explicit __forceinline__ ForwardProducer(const HopperForwardArguments& arguments)
      : arguments_(arguments), loads_(arguments) {}

  /// For a whole warp. Its other lanes leave once the scheduler has no use for them.
  __forceinline__ void run() {
    if (!Tile::kPacked && !kVariant.folded && lane() != 0) return;
    ptx::prefetch_map(arguments_.q);
    if constexpr (!kVariant.scattered) {
      ptx::prefetch_map(arguments_.k);
      if constexpr (!kVariant.latent) ptx::prefetch_map(arguments_.v);
    }
    if (!schedules_early()) follow_earlier_kernels();

    if constexpr (Traits::kIsDense && !kVariant.listed) {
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
    if constexpr (Traits::kRetries) {
      // Consumers that overlap tiles finish theirs at an empty one, and end at a second in a row.
      if constexpr (Traits::kOverlapsTiles) shared_.mailbox.send(WorkTile{});
      shared_.retries.settle_all([&](const WorkTile& work) { launch(work); });
      if constexpr (Traits::kOverlapsTiles) shared_.mailbox.send(WorkTile{});
    }
    shared_.mailbox.send(WorkTile{});
    if (Traits::kIsMixed && ptx::block_index() == 0) ptx::wait_for_earlier_kernels();
    loads_.finish();
  }

 private:
  static constexpr int kQueries = Traits::kQueries;
  static constexpr bool kSchedulesByWarp = kVariant.folded || Traits::kIsMixed;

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
    if constexpr (kVariant.listed) {
      start({ListedWalk(BlockList::of_queries<kQueries>(arguments_.problem, tile)), tile});
    } else {
      const Sequence& sequence = tile.sequence(arguments_.problem);
      const Range queries{tile.first_query, tile.first_query + kQueries};
      const auto walk =
          Traits::Walk::over(sequence, queries, cluster_queries, -Traits::spare_keys(sequence));
      start({walk, tile});
    }
  }

  __forceinline__ void start(const WorkTile& work) {
    if constexpr (Traits::kRetries) shared_.retries.add(work);
    launch(work);
    if constexpr (Traits::kRetries) shared_.retries.settle([&](auto& again) { launch(again); });
  }

  __forceinline__ void launch(const WorkTile& work) {
    shared_.mailbox.send(work);
    loads_.start(work);
    has_started_ = true;
    if constexpr (!kSchedulesByWarp) await_demand();
  }

  /// After start(): waits until the loaders want the next work tile. A scheduler that keeps its
  /// whole warp calls this itself, since a lone lane would spin and take issue slots from
  /// consumers.
  __forceinline__ void await_demand() {
    if constexpr (Traits::kHasDemand) {
      if (kSchedulesByWarp ? !ptx::any_lane(has_started_) : !has_started_) return;
      static_cast<void>(shared_.demand.acquire());
      shared_.demand.advance();
      has_started_ = false;
    }
  }

  const HopperForwardArguments& arguments_;
  typename Traits::Shared shared_;
  Loads loads_;
  bool has_started_ = false;
};

}  // namespace tileattn::device::hopper
