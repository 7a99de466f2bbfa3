// How the keys and values of a work tile reach the shared memory of the Hopper forward kernel.
//
//   contiguous   One thread starts a TMA copy for each block.
//   paged        A thread of each of three warps starts TMA copies of runs of kPageRun keys.
//   scattered    Three whole warps copy the same runs row by row, with cp.async. They widen e4m3
//                where it has landed, while the next tile is on its way. But one thread starts a
//                TMA copy for each block that the widen kernel has put in its pool.
#pragma once

#include "device/attention/paged_keys.cuh"
#include "device/kernels/sm90/forward_traits.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
class KeyLoader {
  using Traits = ForwardTraits<kConfig, kVariant>;
  using WorkTile = typename Traits::WorkTile;

 public:
  /// `rank` counts among the loader warps.
  __forceinline__ KeyLoader(const HopperForwardArguments& arguments, int rank)
      : arguments_(arguments), problem_(arguments.problem), first_row_(rank * kPageRun) {}

  /// For a whole loader warp.
  __forceinline__ void run() {
    if (!kVariant.scattered && lane() != 0) return;
    for (WorkTile work; (work = next_work()).exists();) {
      const int steps = work.blocks.end - work.blocks.begin;
      if constexpr (Traits::kWidens) {
        load_e4m3(work, steps);
      } else if constexpr (kVariant.scattered) {
        copy_rows(work, steps);
      } else {
        for_each_step(work, {0, steps}, [&](int step) {
          if constexpr (kVariant.paged) {
            load_runs(work, work.number_of(work.block_at(step)));
          } else {
            const Corner keys =
                corner_of_keys(problem_, work.tile, work.first_key(work.block_at(step)));
            shared_.k.load(arguments_.k, keys);
            shared_.v.load(arguments_.v, keys);
          }
        });
      }
    }
    if constexpr (kVariant.scattered) ptx::wait_for_copies<0>();
  }

 private:
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kRowStep = Traits::kLoaders * kPageRun;
  static constexpr int kRuns = ceil_div(kKeys, kRowStep);  // of a warp, at most
  static constexpr int kLookups = ceil_div(kRuns, 2);
  static constexpr int kNoRow = -1;
  template <class Layout>
  using RunCopy = TileCopy<Layout, kPageRun, 32, const char, kVariant.kv_element(Traits::kElement)>;
  static constexpr int kPassRows = RunCopy<typename Traits::QLayout>::kRowsPerPass;
  static constexpr int kOwnRows = kRuns * kPageRun / kPassRows;  // of which a lane copies a part

  /// Retries may follow one empty work tile.
  __forceinline__ WorkTile next_work() {
    const WorkTile work = shared_.mailbox.receive();
    return Traits::kRetries && !work.exists() ? shared_.mailbox.receive() : work;
  }

  template <class F>
  __forceinline__ void for_each_step(const WorkTile& work, Range some, F f) {
    const int steps = work.blocks.end - work.blocks.begin;
#pragma unroll 1
    for (int step = some.begin; step < some.end; ++step) {
      if (Traits::kHasDemand && step == max_of(steps - Traits::kBlocksAhead, 0) &&
          first_row_ == 0 && lane() == 0)
        shared_.demand.publish_per_thread();
      f(step);
    }
  }

  __forceinline__ void load_runs(const WorkTile& work, int block) {
    Corner runs[kRuns];
#pragma unroll
    for (int n = 0; n < kRuns; ++n) {
      const int row = first_row_ + n * kRowStep;
      const auto place = row < kKeys
                             ? find_keys(problem_.pages, work.tile, block * kKeys + row, kPageRun)
                             : PlaceInCache{};
      runs[n] = {0, place.row, 0, work.tile.kv_head(problem_), place.page};
    }
    shared_.k.template gather<kPageRun, kRowStep>(arguments_.k, first_row_, runs);
    shared_.v.template gather<kPageRun, kRowStep>(arguments_.v, first_row_, runs);
  }

  /// The pool has a sequence's first keys, and so those of the last steps.
  __forceinline__ void load_e4m3(const WorkTile& work, int steps) {
    WideRange wide{};
    if (arguments_.wide_ranges != nullptr && work.tile.is_in_batch(problem_)) {
      wide = bit_cast<WideRange>(
          ptx::load_global(arguments_.wide_ranges + work.tile.batch * sizeof(wide)));
    }
    const int in_pool = wide.keys.holds(work.blocks.begin * kKeys)
                            ? min_of(wide.keys.end / kKeys - work.blocks.begin, steps)
                            : 0;
    if (in_pool < steps) copy_rows(work, steps - in_pool);
    Corner keys{0, 0, 0, work.tile.kv_head(problem_), 0};
    for_each_step(work, {steps - in_pool, steps}, [&](int step) {
      keys.row = work.block_at(step) * kKeys + wide.shift;
      shared_.k.load_by_one(first_row_ == 0, arguments_.k, keys);
      shared_.v.load_by_one(first_row_ == 0, arguments_.v, keys);
    });
  }

  /// Each half of the warp looks up the keys of a run, a block before they are needed.
  __forceinline__ void copy_rows(const WorkTile& work, int steps) {
    const int kv_head = work.tile.kv_head(problem_);
    PageLookup<typename Traits::Tile> lookups[kLookups];
    const auto look_up = [&](int step) {
#pragma unroll
      for (int n = 0; n < kLookups; ++n) {
        const int row = first_row_ + (2 * n + lane() / kPageRun) * kRowStep + lane() % kPageRun;
        const bool exists = row < kKeys && step < steps;
        lookups[n] = {problem_.pages, work.tile, work.first_key(work.block_at(step)) + row,
                      exists ? 1 : 0};
      }
    };
    look_up(0);
    for_each_step(work, {0, steps}, [&](int step) {
      const ScatteredCache& cache = arguments_.scattered;
      int found[kLookups];
#pragma unroll
      for (int n = 0; n < kLookups; ++n) {
        const auto [page, row] = lookups[n].place(problem_.pages);
        found[n] = page < 0 ? kNoRow : cache.number_of(page, row);
      }
      // A shuffle waits behind the consumers' wgmmas, so all are made at once, for K and V
      // together.
      int numbers[kOwnRows];
#pragma unroll
      for (int n = 0; n < kOwnRows; ++n) {
        numbers[n] = static_cast<int>(ptx::broadcast(
            found[n * kPassRows / 32], n * kPassRows % 32 + lane() / (32 / kPassRows)));
      }
      look_up(step + 1);
      copy_tile(shared_.k, cache.k, kv_head, numbers, problem_.dim);
      if (step > 0) widen<kRuns>(shared_.v);
      copy_tile(shared_.v, cache.v, kv_head, numbers, problem_.dim_v);
      widen<kRuns>(shared_.k);
    });
    widen<0>(shared_.v);
  }

  [[nodiscard]] __forceinline__ bool has_run(int run) const {
    return (run + 1) * kRowStep <= kKeys || first_row_ + run * kRowStep < kKeys;
  }

  /// For a tile after whose copies so many groups were started.
  template <int kLaterGroups, class Layout, int kStages>
  __forceinline__ void widen(Pipeline<Layout, kStages>& tiles) const {
    if constexpr (Traits::kWidens) {
      ptx::wait_for_copies<kLaterGroups>();
#pragma unroll 1
      for (int row = first_row_; row < kKeys; row += kRowStep)
        RunCopy<Layout>::widen(tiles.reserved().from_row(row));
      tiles.publish();
    }
  }

  /// Each run is a group of copies.
  template <class Layout, int kStages>
  __forceinline__ void copy_tile(Pipeline<Layout, kStages>& tiles, const ScatteredRows& rows,
                                 int kv_head, const int (&numbers)[kOwnRows], int dim) {
    static_assert(RunCopy<Layout>::kRowsPerPass == kPassRows);
    const auto start = [&](SharedTile<Layout> tile) {
      RunCopy<Layout> copy(tile, rows.data + kv_head * rows.head_stride, 0);
      copy.keep_address();
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (!has_run(run)) {
          if constexpr (Traits::kWidens) ptx::commit_copies();
          break;
        }
        copy.set_tile(tile.from_row(first_row_ + run * kRowStep));
        copy.template gather<true>(
            [&](int pass, int /*rest*/) {
              const int number = numbers[(run * kPageRun + pass) / kPassRows];
              return FoundRow{rows.offset(number), number != kNoRow};
            },
            columns_of<kVariant.narrow>(dim));
      }
    };
    if constexpr (Traits::kWidens) {
      start(tiles.reserve());
    } else {
      tiles.fill(start);
    }
  }

  const HopperForwardArguments& arguments_;
  const ForwardProblem& problem_;
  int first_row_;
  typename Traits::Shared shared_;
};

}  // namespace tileattn::device::hopper
