// The keys and values of one decode work tile, on their way through the stages of its warps.
#pragma once

#include "device/attention/functions.cuh"
#include "device/kernels/decode/cache_runs.cuh"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
class DecodeStages {
  using WorkTile = DecodeWorkTile<kConfig, kVariant>;
  using Rows = DecodeRows<kConfig, kVariant>;
  static constexpr int kStages = DecodeConfig::kStages;
  static constexpr int kKeys = kConfig.keys();
  static constexpr int kWarps = kConfig.tile_warps();
  static constexpr int kRuns = kKeys / kPageRun / kWarps;  // of a warp in a step
  using KLayout = TileLayout<kConfig.staged(), kKeys, kConfig.d_head>;
  using VLayout = TileLayout<kConfig.staged(), kKeys, Rows::kValueDim>;

 public:
  struct Stage {
    SharedTile<KLayout> k;
    SharedTile<VLayout> v;
  };

  /// Starts to look up the first pages.
  __forceinline__ DecodeStages(const DecodeArguments& arguments, const WorkTile& work, int kv_head,
                               u32 own_warp)
      : arguments_(arguments),
        work_(work),
        kv_head_(kv_head),
        first_row_(own_warp % kWarps * kPageRun),
        stages_(ptx::shared_memory() + own_warp / kWarps * kConfig.tile_bytes()),
        runs_(arguments.problem, work, kv_head, work.first_key(work.steps.begin) + first_row_) {}

  /// Starts the first copies.
  __forceinline__ void start() {
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 1; ++ahead) copy(work_.steps.begin + ahead);
    runs_.check_length();
  }

  /// In place of the first acquire(). The warp has copied only to its own rows, so it needs no
  /// other.
  __forceinline__ void abandon() const {
    ptx::wait_for_copies<0>();
    ptx::sync_warp();
  }

  /// Whether the mask function hides the next step to be acquired. Its stage then holds nothing.
  [[nodiscard]] __forceinline__ bool is_hidden(u32 step) const {
    return kVariant.mask_mod && (hidden_stages_ >> step % kStages & 1) != 0;
  }

  /// To be called for each step in turn. It gives up the stage of the step before.
  __forceinline__ Stage acquire(int step) {
    ptx::wait_for_copies<2 * kRuns*(kStages - 2)>();
#pragma unroll
    for (int row = 0; row < kRuns * kPageRun && !is_hidden(step); row += kPageRun) {
      runs_.widen(stage_of(step).k.from_row(first_row_ + row));
      runs_.widen(stage_of(step).v.from_row(first_row_ + row));
    }
    sync();
    copy(step + kStages - 1);
    return stage_of(step);
  }

  [[nodiscard]] __forceinline__ bool has_met_missing_page() const {
    return runs_.has_met_missing_page();
  }

  __forceinline__ void finish() const {
    ptx::wait_for_copies<0>();
    sync();
  }

  /// After finish(): gives the block's first warp the merge of all warps' results, which pass
  /// through their stages in pairs.
  __forceinline__ void merge_in_first_warp(typename Rows::Result& result, float unit) const {
    constexpr u32 kPairBytes = 2 * kFloatBytes;
    const auto for_each_pair = [](typename Rows::Result& of, u32 stages, auto f) {
      u32 address = stages + lane() * kPairBytes;
#pragma unroll
      for (int i = 0; i < Rows::kLaneRows; ++i) {
        f(address, of.states[i].max, of.states[i].sum);
#pragma unroll
        for (int j = 0; j < Rows::Output::kLaneColumns; j += 2)
          f(address += 32 * kPairBytes, of.values(i, j), of.values(i, j + 1));
        address += 32 * kPairBytes;
      }
    };
    static_assert(32 * sizeof(result) <= kConfig.tile_bytes());
    const int own = ptx::thread_index_afresh() / 32;
#pragma unroll 1
    for (int distance = 1; distance < kConfig.warps(); distance *= 2) {
      const int place = own & (2 * distance - 1);
      if (place == distance)
        for_each_pair(result, stages_,
                      [](u32 to, float a, float b) { ptx::store_shared(to, a, b); });
      ptx::sync_block();
      if (place != 0 || own + distance >= kConfig.warps() - arguments_.schedule.is_thin) continue;
      typename Rows::Result more;
      for_each_pair(more, stages_ + distance * kConfig.tile_bytes(),
                    [](u32 from, float& a, float& b) { ptx::load_shared(from, a, b); });
      result.merge(more, unit);
    }
    if (!arguments_.schedule.is_unsplit) ptx::sync_block();  // another tile may follow
  }

 private:
  static __forceinline__ void sync() {
    if constexpr (kWarps > 1) {
      ptx::sync_block();
    } else {
      ptx::sync_warp();
    }
  }

  /// For each step in turn. The lanes bound the mask function on 32 steps at once. They do that for
  /// the whole GQA group, so that warps which share a stage agree.
  __forceinline__ void classify(u32 step) {
    constexpr int kMostEntries = 4 * kKeys;
    const u32 place = (step - work_.steps.begin) % 32;
    if (place == 0) {
      const ForwardProblem& problem = arguments_.problem;
      auto request = work_.request;
      request.head = kv_head_ * problem.group.value();
      const Sequence& sequence = request.own_sequence;
      const Range tokens{work_.first_token,
                         min_of(work_.first_token + kConfig.tokens(), sequence.queries)};
      const int own = static_cast<int>(step + lane());
      const int key = work_.first_key(min_of(own, work_.steps.end));
      const Range keys{key, key + min_of(kKeys, sequence.keys - key)};
      const bool hides =
          own < work_.steps.end && keys.begin < keys.end &&
          !may_keep_any(problem, request, tokens, keys, problem.group.value(), kMostEntries);
      hidden_steps_ = ptx::sum_of_lanes(int{hides} << lane());
    }
    const u32 stage = 1U << step % kStages;
    hidden_stages_ =
        (hidden_steps_ >> place & 1) != 0 ? hidden_stages_ | stage : hidden_stages_ & ~stage;
  }

  /// Each run of keys is a group of copies, and so is each run of values.
  __forceinline__ void copy(int step) {
    const Stage stage = stage_of(step);
    if constexpr (kVariant.mask_mod) classify(step);
#pragma unroll
    for (int run_index = 0; run_index < kRuns; ++run_index) {
      const int row = first_row_ + run_index * kPageRun;
      if (is_hidden(step)) runs_.skip();
      if (step >= work_.steps.end || is_hidden(step)) {
        ptx::commit_copies();
        ptx::commit_copies();
        continue;
      }
      runs_.next(work_.first_key(step) + row, [&](auto copy_run) {
        copy_run(stage.k.from_row(row), arguments_.k, arguments_.problem.dim);
        copy_run(stage.v.from_row(row), arguments_.v, arguments_.problem.dim_v);
      });
    }
  }

  [[nodiscard]] __forceinline__ Stage stage_of(u32 step) const {
    const SharedTile<KLayout> k{stages_ + step % kStages * 2 * KLayout::kBytes};
    return {k, {k.end()}};
  }

  const DecodeArguments& arguments_;
  const WorkTile& work_;
  int kv_head_;
  int first_row_;
  u32 stages_;
  u32 hidden_steps_ = 0;   // a bit for each of the 32 that were classified last
  u32 hidden_stages_ = 0;  // and for the step in each stage
  CacheRuns<kConfig, kVariant, kWarps * kPageRun> runs_;
};

}  // namespace tileattn::device
