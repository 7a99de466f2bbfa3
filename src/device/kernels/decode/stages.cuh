// The keys and values of one decode work tile, on their way through a warp's own stages.
#pragma once

#include "device/attention/paged_keys.cuh"
#include "device/attention/request.cuh"
#include "device/kernels/decode/rows.cuh"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
class DecodeStages {
  using WorkTile = DecodeWorkTile<kConfig, kVariant>;
  using Rows = DecodeRows<kConfig, kVariant>;
  static constexpr int kStages = DecodeConfig::kStages;
  static constexpr int kKeys = kConfig.keys();
  using KLayout = TileLayout<kConfig.element, kKeys, kConfig.d_head>;
  using VLayout = TileLayout<kConfig.element, kKeys, Rows::kValueDim>;

 public:
  struct Stage {
    SharedTile<KLayout> k;
    SharedTile<VLayout> v;
  };

  /// Starts the first copies.
  __forceinline__ DecodeStages(const DecodeArguments& arguments, const WorkTile& work, int kv_head,
                               u32 own_warp)
      : arguments_(arguments),
        work_(work),
        kv_head_(kv_head),
        stages_(ptx::shared_memory() + own_warp * (kConfig.shared_bytes() / kConfig.warps())),
        runs_(arguments.problem.pages, work.request, work.first_key(work.segment.steps.begin)) {
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 1; ++ahead) copy(work.segment.steps.begin + ahead);
    // Here this load waits in the shadow of those copies.
    if constexpr (kVariant.paged)
      runs_.miss_if(exceeds_cache(arguments.problem, work.request.batch));
  }

  /// To be called for each step in turn. It gives up the stage of the step before.
  __forceinline__ Stage acquire(int step) {
    ptx::wait_for_copies<2 * (kKeys / kPageRun) * (kStages - 2)>();
    ptx::sync_warp();
    copy(step + kStages - 1);
    return stage_of(step);
  }

  [[nodiscard]] __forceinline__ bool has_met_missing_page() const {
    return runs_.has_met_missing_page();
  }

  __forceinline__ void finish() const {
    ptx::wait_for_copies<0>();
    ptx::sync_warp();
  }

 private:
  /// Each run of keys is a group of copies, and so is each run of values.
  __forceinline__ void copy(int step) {
    const Stage stage = stage_of(step);
#pragma unroll
    for (int row = 0; row < kKeys; row += kPageRun) {
      if (step >= work_.segment.steps.end) {
        ptx::commit_copies();
        ptx::commit_copies();
        continue;
      }
      const int first_key = work_.first_key(step) + row;
      const auto k = run_copy(stage.k.from_row(row), arguments_.k);
      const auto v = run_copy(stage.v.from_row(row), arguments_.v);
      const ForwardProblem& problem = arguments_.problem;
      if (!kVariant.paged || problem.pages.has_whole_runs) [[likely]] {
        const PlaceInCache run = runs_.next();
        const auto rows = visible_rows(run, first_key);
        moved(k, arguments_.k, run).load_once(rows, Rows::columns(problem.dim));
        moved(v, arguments_.v, run).load_once(rows, Rows::columns(problem.dim_v));
      } else {
        const auto finder = [&](const Tensor<const char>& cache) {
          return [&](int pass, int rest) {
            return address_in(cache, kv_head_, runs_.find(first_key + pass + rest));
          };
        };
        k.template gather<true>(finder(arguments_.k), Rows::columns(problem.dim));
        v.template gather<true>(finder(arguments_.v), Rows::columns(problem.dim_v));
      }
    }
  }

  [[nodiscard]] __forceinline__ auto visible_rows(PlaceInCache run, int first_key) const {
    const Range keys = work_.request.own_sequence.template visible<kVariant>().from(first_key);
    const int end = run.page < 0 ? 0 : keys.end;
    if constexpr (kVariant.windowed) {
      return Range{keys.begin, end};
    } else {
      return Below{end};
    }
  }

  /// From the start of page 0.
  template <class Layout>
  __forceinline__ auto run_copy(SharedTile<Layout> to, const Tensor<const char>& cache) const {
    return TileCopy<Layout, kPageRun, 32, const char>(to, cache.at(0, kv_head_, 0),
                                                      cache.row_stride);
  }

  template <class Copy>
  static __forceinline__ Copy moved(Copy copy, const Tensor<const char>& cache, PlaceInCache to) {
    copy.move_bytes(static_cast<u32>(max_of(to.page, 0)) * cache.batch_stride +
                    static_cast<u32>(to.row) * cache.row_stride);
    return copy;
  }

  [[nodiscard]] __forceinline__ Stage stage_of(u32 step) const {
    const SharedTile<KLayout> k{stages_ + step % kStages * 2 * KLayout::kBytes};
    return {k, {k.end()}};
  }

  const DecodeArguments& arguments_;
  const WorkTile& work_;
  int kv_head_;
  u32 stages_;
  RunFinder<typename WorkTile::Head> runs_;
};

}  // namespace tileattn::device
