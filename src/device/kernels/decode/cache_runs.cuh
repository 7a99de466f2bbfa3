// A decode warp's copies of runs of kPageRun keys or values, from a cache or a plain tensor.
#pragma once

#include "device/attention/paged_keys.cuh"
#include "device/kernels/decode/rows.cuh"

namespace tileattn::device {

/// A run begins every kStride keys, which may be negative.
template <DecodeConfig kConfig, Variant kVariant, int kStride>
class CacheRuns {
  using WorkTile = DecodeWorkTile<kConfig, kVariant>;
  using Rows = DecodeRows<kConfig, kVariant>;

 public:
  /// Starts to look up the first pages.
  __forceinline__ CacheRuns(const ForwardProblem& problem, const WorkTile& work, int kv_head,
                            int first_key)
      : problem_(problem),
        work_(work),
        kv_head_(kv_head),
        runs_(problem.pages, work.request, first_key) {}

  /// Moves on to the run that begins at `key`, and calls f(copy). Then copy(to, cache, dim) starts
  /// one group of copies.
  template <class F>
  __forceinline__ void next(int key, F f) {
    if (!kVariant.paged || problem_.pages.has_whole_runs) [[likely]] {
      const PlaceInCache run = runs_.next_run();
      const auto rows = visible_rows(run, key);
      f([&]<class Layout>(SharedTile<Layout> to, const Tensor<const char>& cache, int dim) {
        Copy<Layout> copy(to, cache.at(0, kv_head_, 0), cache.row_stride);
        copy.move_bytes(row_in(cache, run).offset);
        copy.load_once(rows, Rows::columns(dim));
      });
    } else {
      runs_.next_keys();
      f([&]<class Layout>(SharedTile<Layout> to, const Tensor<const char>& cache, int dim) {
        const auto row_of = runs_.rows_in(cache);
        Copy<Layout>(to, cache.at(0, kv_head_, 0), 0)
            .template gather<true, true>([&](int pass, int rest) { return row_of(pass + rest); },
                                         Rows::columns(dim));
      });
    }
  }

  /// Moves on without a copy.
  __forceinline__ void skip() {
    next(0, [](auto /*copy*/) {});
  }

  /// For a run whose copies have arrived.
  template <class Layout>
  static __forceinline__ void widen(SharedTile<Layout> run) {
    Copy<Layout>::widen(run);
  }

  /// Its load can wait in the shadow of the first copies.
  __forceinline__ void check_length() {
    if constexpr (kVariant.paged) runs_.miss_if(exceeds_cache(problem_, work_.request.batch));
  }

  /// For all warps of the tile.
  [[nodiscard]] __forceinline__ bool has_met_missing_page() const {
    const bool own = runs_.has_met_missing_page();
    return kConfig.tile_warps() > 1 ? ptx::any_thread(own) : ptx::any_lane(own);
  }

 private:
  template <class Layout>
  using Copy = TileCopy<Layout, kPageRun, 32, const char, kVariant.kv_element(kConfig.element)>;

  [[nodiscard]] __forceinline__ auto visible_rows(PlaceInCache run, int first_key) const {
    const Range keys = work_.request.own_sequence.template visible<kVariant>().from(first_key);
    const int end = run.page < 0 ? 0 : keys.end;
    if constexpr (kVariant.windowed) {
      return Range{keys.begin, end};
    } else {
      return Below{end};
    }
  }

  const ForwardProblem& problem_;
  const WorkTile& work_;
  int kv_head_;
  RunFinder<typename WorkTile::Head, kStride> runs_;
};

}  // namespace tileattn::device
