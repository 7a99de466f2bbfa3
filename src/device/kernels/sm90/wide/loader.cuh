// How Q, K and V reach the stages of the Hopper forward kernel for wide heads. Three warps share
// each tile.
//
//   contiguous   Each warp starts the TMA copies of every third panel.
//   paged        The same, with a lane for each run of keys that shares a page.
//   scattered    Each warp copies every third group of 8 rows with cp.async, and widens e4m3 where
//                it has landed, while the next tile is on its way. key_indices may name the rows.
#pragma once

#include "device/attention/key_indices.cuh"
#include "device/kernels/sm90/tile_scheduler.cuh"
#include "device/kernels/sm90/wide/stages.cuh"

namespace tileattn::device::hopper::wide {

template <auto kConfig, Variant kVariant>
class Loader {
  using Traits = wide::Traits<kConfig, kVariant>;
  using WorkTile = typename Traits::WorkTile;
  using Tile = typename Traits::Tile;
  using Stages = typename Traits::Stages;

 public:
  /// `rank` counts among the loader warps.
  __forceinline__ Loader(const HopperForwardArguments& arguments, int rank)
      : arguments_(arguments), problem_(arguments.problem), rank_(rank) {}

  __forceinline__ void run() {
    for (WorkTile work; (work = shared_.mailbox.receive()).exists();) load(work);
    if constexpr (kVariant.scattered) ptx::wait_for_copies<0>();
    if (Traits::cluster_size(arguments_) == 1) return;
    // The peer's warps signal this block until they are done.
#pragma unroll 1
    for (int stage = 0; stage < Stages::kCount; ++stage) {
      shared_.stages.wait_until_free();
      shared_.stages.advance();
    }
  }

 private:
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kGroupRows = Traits::kGroupRows;
  static constexpr int kGroups = ceil_div(kKeys / kGroupRows, kLoaders);  // of a warp, at most
  static constexpr int kNoRow = -1;
  template <int kColumns>
  using GroupCopy = typename Traits::template GroupCopy<kColumns>;

  /// Where the lane's part of a block lies.
  struct Source {
    int kv_head;
    int number;  ///< of a scattered row
    Corner corner;
  };

  /// V follows the next block's K, which is the order in which their places become free.
  __forceinline__ void load(const WorkTile& work) {
    Stages& stages = shared_.stages;
    const int steps = work.blocks.end - work.blocks.begin;
    is_bad_ = has_bad_length(problem_, work.tile);
    if constexpr (kVariant.sparse) read_index(work, 0);
    if constexpr (!kVariant.sparse) look_up(work, 0);
    load_q(work.tile);
    if constexpr (kVariant.sparse) look_up(work, 0);
    Stages last_stage;
    Source last{};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (Traits::kHasDemand && step == max_of(steps - Traits::kBlocksAhead, 0) && rank_ == 0)
        shared_.demand.publish();
      u32 hidden = 0;
      const Source source = found(work, step, hidden);
      if (step + 1 < steps) look_up(work, step + 1);
      stages.wait_until_free();
      if ((kVariant.sparse || kVariant.paged) && lane() == 0)
        ptx::store_shared(stages.hidden() + 4 * rank_, hidden);
      copy<Event::keys>(stages, source);
      if (step > 0) load_v(last_stage, last);
      last_stage = stages;
      last = source;
      stages.advance();
    }
    widen_last<0>();
    load_v(last_stage, last);
    widen_last<0>();
  }

  __forceinline__ void load_q(const Tile& tile) {
    Stages& stages = shared_.stages;
    stages.wait_until_free();
    ptx::sync_warp();
    if constexpr (!kVariant.latent) stages.signal(Event::values);
    const int rows = kVariant.folded ? arguments_.folding.rows() : Traits::kQueries;
    const Corner corner{0, tile.first_query, tile.first_query_row(), tile.head, tile.batch_entry()};
    if (lane() == 0) {
      expect<Traits::kDim>(stages.barrier(Event::keys), rows);
      load_panels<Traits::kDim>(stages, Event::keys, arguments_.q, corner, 0, Fetch::alone);
    }
    if constexpr (Traits::kArrivesAfterCopies) {
      if constexpr (!kVariant.latent) ptx::arrive(stages.barrier(Event::values));
      ptx::arrive(stages.barrier(Event::keys));
    }
    if constexpr (Traits::kSharedColumns > 0) {
      ptx::arrive(stages.barrier(Event::values));
      ptx::arrive_if(rank_ == 0 && lane() < 4, stages.barrier(Event::keys));  // for the other warps
    }
    stages.advance();
  }

  __forceinline__ void load_v(const Stages& stage, const Source& source) {
    if constexpr (!kVariant.latent) {
      stage.wait_for(Event::scores);
      copy<Event::values>(stage, source);
    }
  }

  /// The lane's in a block, or one past the block if it has none.
  [[nodiscard]] __forceinline__ int own_row() const {
    const int own = static_cast<int>(lane());
    if constexpr (!kVariant.scattered) return own * arguments_.page_run;
    return (rank_ + own / kGroupRows * kLoaders) * kGroupRows + own % kGroupRows;
  }

  __forceinline__ void read_index(const WorkTile& work, int step) {
    const int entry = own_row() < kKeys ? work.block_at(step) * kKeys + own_row() : -1;
    index_ = {problem_, work.tile, work.tile.first_query, entry};
  }

  /// Starts to read the page of the lane's keys, and the index that the next step needs for that.
  __forceinline__ void look_up(const WorkTile& work, int step) {
    if constexpr (kVariant.sparse) {
      const int key = index_.key(problem_, work.tile, work.tile.first_query);
      is_bad_ |= key == KeyIndex<Tile>::kBad;
      lookup_ = {problem_.pages, work.tile, key, key >= 0 ? 1 : 0};
      read_index(work, step + 1);
    } else if constexpr (kVariant.paged || kVariant.scattered) {
      const int count = kVariant.scattered ? 1 : arguments_.page_run;
      lookup_ = {problem_.pages, work.tile, work.block_at(step) * kKeys + own_row(),
                 own_row() < kKeys ? count : 0};
    }
  }

  [[nodiscard]] __forceinline__ Source found(const WorkTile& work, int step, u32& hidden) {
    const int kv_head = work.tile.kv_head(problem_);
    if constexpr (!kVariant.paged && !kVariant.scattered)
      return {0, 0, corner_of_keys(problem_, work.tile, work.first_key(work.block_at(step)))};
    const auto [page, row] = lookup_.place(problem_.pages);
    if constexpr (kVariant.sparse)
      hidden = ptx::sum_of_lanes(page < 0 && own_row() < kKeys ? 1 << lane() : 0);
    is_bad_ |= page == PlaceInCache::kMissing;
    if (ptx::any_lane(is_bad_)) hidden |= Traits::kBadTile;
    if constexpr (!kVariant.scattered) return {0, 0, {0, row, 0, kv_head, page}};
    const ScatteredCache& cache = arguments_.scattered;
    return {kv_head, page < 0 ? kNoRow : cache.number_of(page, row), {}};
  }

  template <Event kEvent>
  __forceinline__ void copy(const Stages& stage, const Source& source) {
    constexpr bool kIsK = kEvent == Event::keys;
    constexpr int kColumns = kIsK ? Traits::kDim : Traits::kValueDim;
    ptx::sync_warp();  // or the stage could be freed again before a lane has seen it free
    if constexpr (kVariant.scattered) {
      copy_rows<kColumns>(stage, kIsK ? arguments_.scattered.k : arguments_.scattered.v, source,
                          kIsK ? problem_.dim : problem_.dim_v);
      if constexpr (Traits::kWidens) {
        if constexpr (Traits::kSharedColumns > 0)
          ptx::arrive_after_copies(stage.barrier(Event::values));
        widen_last<1>();
        narrow_ = {stage, kEvent};
      } else {
        ptx::arrive_after_copies(stage.barrier(kEvent));
        stage.signal(kEvent);
      }
    } else {
      if (lane() == 0) expect<kColumns>(stage.barrier(kEvent), kKeys);
      if constexpr (kVariant.paged) ptx::sync_warp();
      const int row = kVariant.paged ? own_row() : static_cast<int>(lane()) * kKeys;
      if (row < kKeys) {
        load_panels<kColumns>(stage, kEvent, kIsK ? arguments_.k : arguments_.v, source.corner, row,
                              Traits::cluster_size(arguments_) == 2 ? Fetch::multicast
                              : arguments_.reads_keys_once          ? Fetch::once
                                                                    : Fetch::alone);
      }
    }
  }

  template <int kColumns>
  __forceinline__ void expect(u32 barrier, int rows) const {
    const int panels = (kColumns / Stages::kPanelColumns + kLoaders - 1 - rank_) / kLoaders;
    ptx::arrive_expecting(barrier, panels * rows * Stages::Panel::kRowBytes);
  }

  /// The blocks of a cluster take turns at the panels that they share.
  template <int kColumns>
  __forceinline__ void load_panels(const Stages& stage, Event event, const TensorMap& map,
                                   Corner corner, int first_row, Fetch fetch) const {
#pragma unroll 1
    for (int panel = rank_; panel < kColumns / Stages::kPanelColumns; panel += kLoaders) {
      corner.column = panel * Stages::kPanelColumns;
      const u32 to = stage.template tile<kColumns>(corner.column).from_row(first_row).address;
      if (fetch == Fetch::alone) ptx::load_box(to, map, corner, stage.barrier(event));
      if (fetch == Fetch::once) ptx::load_box_once(to, map, corner, stage.barrier(event));
      if (fetch == Fetch::multicast && panel % 2 == cluster_rank())
        ptx::multicast_box(to, map, corner, stage.barrier(event));
    }
  }

  /// A shuffle waits behind the wgmmas, so all are made at once.
  template <int kColumns>
  __forceinline__ void copy_rows(const Stages& stage, const ScatteredRows& rows,
                                 const Source& source, int dim) const {
    constexpr int kPassRows = GroupCopy<kColumns>::kRowsPerPass;
    constexpr int kPasses = kGroupRows / kPassRows;
    const u32 own_row = lane_afresh() / (32 / kPassRows);
    int numbers[kGroups * kPasses];
#pragma unroll
    for (int n = 0; n < kGroups * kPasses; ++n) {
      numbers[n] = static_cast<int>(ptx::broadcast(source.number, n * kPassRows + own_row));
    }
    const auto tile = stage.template tile<kColumns>();
    GroupCopy<kColumns> copy(tile, rows.data + source.kv_head * rows.head_stride, 0);
    copy.keep_address();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int first_row = (rank_ + group * kLoaders) * kGroupRows;
      if (group == kGroups - 1 && first_row >= kKeys) {
        ptx::commit_copies();
        break;
      }
      copy.set_tile(tile.from_row(first_row));
      copy.template gather<true>(
          [&](int pass, int /*rest*/) {
            const int number = numbers[group * kPasses + pass / kPassRows];
            return FoundRow{rows.offset(number), number != kNoRow};
          },
          columns_of<kVariant.narrow>(dim));
    }
  }

  /// Finishes the e4m3 tile after whose copies those of so many others were started.
  template <int kLaterTiles>
  __forceinline__ void widen_last() {
    if (!Traits::kWidens || narrow_.event == Event::released) return;
    constexpr int kFirst = Traits::kSharedColumns;
    const Stages& stage = narrow_.stage;
    if constexpr (kFirst > 0) {
      stage.wait_for(Event::values);
    } else {
      ptx::wait_for_copies<kLaterTiles * kGroups>();
    }
#pragma unroll 1
    for (int row = rank_ * kGroupRows; row < kKeys; row += kLoaders * kGroupRows) {
      Traits::template widen<Traits::kValueDim - kFirst>(stage, row, kFirst);
      if (Traits::kDim > Traits::kValueDim && (kVariant.latent || narrow_.event == Event::keys))
        Traits::template widen<Stages::kPanelColumns>(stage, row, Traits::kValueDim);
    }
    ptx::fence_shared_for_async();
    ptx::sync_warp();
    stage.signal(kVariant.latent ? Event::keys : narrow_.event);
    narrow_.event = Event::released;
  }

  struct NarrowTile {
    Stages stage;
    Event event = Event::released;  ///< that announces it, or this one if there is no such tile
  };

  const HopperForwardArguments& arguments_;
  const ForwardProblem& problem_;
  int rank_;
  typename Traits::Shared shared_;
  KeyIndex<Tile> index_;
  PageLookup<Tile> lookup_;
  bool is_bad_ = false;
  NarrowTile narrow_{};
};

}  // namespace tileattn::device::hopper::wide
