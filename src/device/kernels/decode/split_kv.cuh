// Split-KV attention of a few tokens over many keys, which is bound by memory. It runs on any GPU.
//
// Roles     A work tile's rows are some tokens of the heads of one GQA group, so their K and V are
//           read once. Up to 16 rows take a warp, which works alone, and more take a whole block.
//           The tiles of a stream-K partition have the same keys of all KV heads, and so read whole
//           pages together. Each warp adds up the lengths to find its steps. If the tiles are
//           few, the warps of a block instead divide the keys of one, and the first writes it.
//           A batch-invariant tile always takes a block. It must go through its keys in one order,
//           so warps with the same rows divide the keys of Q Kᵀ and the columns of P V. If
//           the block has its SM to itself, as many warps again make the copies.
// Shared    [ stages of K and V ] for each warp, or for the warps that share keys
//           [ ring of K and V ][ scores ] if it is batch-invariant
// Barriers  One for each step, of the warp or of the block, or two with the ring. One of the block
//           for each round of a merge, and one after it.
#pragma once

#include "device/attention/mask.cuh"
#include "device/attention/score_function.cuh"
#include "device/attention/softmax.cuh"
#include "device/kernels/decode/ring.cuh"
#include "device/kernels/decode/stages.cuh"
#include "device/tile/gemm.cuh"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
class Decode {
 public:
  using Arguments = DecodeArguments;
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kCtasPerSm = kConfig.loaders > 0 ? 1 : 2;

  static __forceinline__ void run(const Arguments& arguments) {
    const u32 own_warp = kConfig.loaders > 0 ? warp() % kConfig.warps() : warp();
    const auto [partition, rank] = arguments.partition_ranks.divide(
        WorkTile::divides_keys(arguments) ? ptx::block_index()
                                          : ptx::block_index() * kConfig.warps() + own_warp);
    const Rows rows(arguments, rank);
    if (partition >= arguments.partitions) return follow_earlier_kernels();
    const ForwardProblem& problem = arguments.problem;
    prefetch_table(problem);

    const Range batch = arguments.schedule.is_unsplit ? Range{partition, partition + 1}
                                                      : Range{0, problem.ragged.batch_size};
    Requests requests(problem, batch, ptx::block_index() < arguments.resident_blocks);
    Scheduler scheduler = Scheduler::of(arguments, requests, partition);
    if (requests.are_guessed() && arguments.schedule.prefetches)
      prefetch_keys(arguments, requests, scheduler, rows.kv_head());
    // Wide heads have no registers to spare for a guess that lasts into the loop.
    if (kDim > 128 && !requests.confirm()) [[unlikely]] {
      scheduler = Scheduler::of(arguments, requests, partition);
    }

    const auto compute = [&](WorkTile work) {
      if (requests.are_guessed()) follow_earlier_kernels();
      work.request.set_head(problem, rows.head_of(0));
      Decode tile(arguments, rows, work, own_warp);
      if (!requests.confirm()) [[unlikely]] {
        tile.stages_.abandon();
        return false;
      }
      tile.compute();
      return true;
    };
    // A guess that gave the warp no work must be confirmed too.
    while (!scheduler.for_each(arguments, requests, compute) || !requests.confirm()) [[unlikely]] {
      scheduler = Scheduler::of(arguments, requests, partition);
    }
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr Element kKvElement = kVariant.kv_element(kElement);
  static constexpr bool kKeepsFp8 = kConfig.keeps_fp8 != 0;
  static constexpr int kKeys = kConfig.keys();
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kTileThreads = 32 * (kConfig.tile_warps() + kConfig.loaders);
  static constexpr int kStepsAhead = kConfig.is_invariant() ? 2 : 4;
  static_assert(kConfig.heads <= 8 || !differs_by_head(kVariant), "a lane then has one head");
  static_assert(!kConfig.is_invariant() || !kVariant.hides_keys());
  static_assert(!kKeepsFp8 || (kConfig.tile_warps() == 1 && !kVariant.hides_keys()));
  static_assert(kVariant.mask != Mask::per_key, "the lanes' heads differ, so they share no flags");

  using WorkTile = DecodeWorkTile<kConfig, kVariant>;
  using Scheduler = DecodeScheduler<kConfig, kVariant>;
  using Requests = typename Scheduler::Requests;
  using Rows = DecodeRows<kConfig, kVariant>;
  using Result = typename Rows::Result;

  using Softmax = OnlineSoftmax<kElement, Rows::kLaneRows>;
  using Stages = typename OneOf<kConfig.is_invariant(), DecodeRing<kConfig, kVariant>,
                                DecodeStages<kConfig, kVariant>>::Type;

  /// The warp's own. To the masks and the score function, a row is its token.
  struct Scores : Accumulator<16, kKeys / kConfig.column_warps()> {
    static __forceinline__ int row(int i, u32 own = lane()) { return Rows::token_of(i, own); }
  };

  /// While earlier kernels still run, brings into the L2 what will likely be the first keys and
  /// values.
  static __forceinline__ void prefetch_keys(const Arguments& arguments, const Requests& requests,
                                            const Scheduler& scheduler, int kv_head) {
    const ForwardProblem& problem = arguments.problem;
    int steps_left = kStepsAhead;
    scheduler.for_each(arguments, requests, [&](const WorkTile& work) {
      const typename Requests::Guess request(work.request.batch, work.request.own_sequence);
      const Range steps = work.steps;
      const int count = min_of(steps_left, steps.end - steps.begin);
      const int first = work.first_key(steps.begin + (kConfig.is_invariant() ? count - 1 : 0));
#pragma unroll 1
      for (int n = ptx::thread_index() % kTileThreads; n < count * kKeys; n += kTileThreads) {
        const int key = first + n;
        const auto [page, row] = find_keys(problem.pages, request, key);
        if (page < 0) continue;
        const char* const k = ptx::opaque(arguments.k.at(page, kv_head, row));
        const char* const v = ptx::opaque(arguments.v.at(page, kv_head, row));
#pragma unroll
        for (int column = 0; column < kDim; column += 128 / bytes_of(kKvElement)) {
          if (column < problem.dim) ptx::prefetch_global(k + bytes_of(kKvElement, column));
          if (column < problem.dim_v) ptx::prefetch_global(v + bytes_of(kKvElement, column));
        }
      }
      return (steps_left -= steps.end - steps.begin) > 0;
    });
  }

  /// That needs the lengths and then the page table, which meanwhile comes from memory.
  static __forceinline__ void prefetch_table(const ForwardProblem& problem) {
    const PageTable& table = problem.pages;
    if (!ptx::kHasDependentLaunch || !kVariant.paged || table.data == nullptr ||
        problem.ragged.batch_size > Requests::kMostGuessed) {
      return;
    }
    const u32 line = ptx::block_index() * kConfig.warps() + ptx::thread_index() / 32;
    const u32 column = line * 16;
    if (lane() < problem.ragged.batch_size &&
        column < table.page_size.divide(problem.whole.keys).quotient)
      ptx::prefetch_global(table.data + lane() * table.batch_stride + column * table.entry_stride);
  }

  __forceinline__ Decode(const Arguments& arguments, const Rows& rows, const WorkTile& work,
                         u32 own_warp)
      : arguments_(arguments),
        rows_(rows),
        work_(work),
        stages_(arguments, work, rows.kv_head(), own_warp),
        queries_(rows.load_queries(work)),
        scalars_(arguments.problem) {
    stages_.start();
    scalars_.load(work.request.batch, work.request.head);
  }

  __forceinline__ void compute() {
    const UnitPart& part = work_.part;
    if constexpr (kConfig.is_invariant()) {
      compute_segments();
      stages_.finish();
      if (Stages::is_loader()) return;
    } else {
      Result result = attend(work_.steps);
      stages_.finish();
      if constexpr (kConfig.can_divide_keys()) {
        if (WorkTile::divides_keys(arguments_)) {
          stages_.merge_in_first_warp(result, scalars_->unit_log2);
          if (ptx::thread_index_afresh() >= 32) return;
        }
      }
      deliver(result);
    }
    if (arguments_.schedule.is_unsplit) return;
    if (part.steps.begin == 0 && rows_.has_first_row() && lane() == 0) {
      const KvSplits splits = part.splits(work_.blocks.end - work_.blocks.begin);
      ptx::store_global(arguments_.splits + work_.ordinal * sizeof(KvSplits),
                        as_float(splits.first_slot), as_float(splits.count));
    }
  }

  __forceinline__ void deliver(const Result& result) const {
    if (work_.part.is_whole) {
      rows_.write(result, work_, scalars_);
    } else {
      rows_.leave_in_slot(result, work_, work_.part.slot);
    }
  }

  /// The part that has a unit's first segments merges them itself.
  __forceinline__ void compute_segments() {
    const Range steps = work_.steps;
    Result storage;
    Result& sum = kConfig.merges_in_registers() ? storage : *ptx::opaque(&storage);
    int slot = work_.part.slot;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end;) {
      const int later = static_cast<u32>(work_.first_key(step)) / kKeys % segment_blocks(kKeys);
      const int end = min_of(step + 1 + later, steps.end);
      const Result segment = attend({step, end});
      const bool is_first = step == 0;
      step = end;
      if (Stages::is_loader()) continue;
      if (steps.begin > 0) {
        rows_.leave_in_slot(segment, work_, slot++);
      } else if (is_first) {
        sum = segment;
      } else {
        sum.merge(segment, scalars_->unit_log2);
      }
    }
    if (steps.begin == 0 && !Stages::is_loader()) deliver(sum);
  }

  __forceinline__ Result attend(Range steps) {
    Softmax softmax(scalars_.get());
    Result result;
    result.values.clear();
    const auto add = [&](auto& scores, const auto& v) {
      const auto p = softmax.template update<false>(scores, result.values);
      Gemm<kElement, kKeys, 16, false>::into(result.values, p, v);
    };
    if constexpr (kConfig.loaders > 0) {
      if (Stages::is_loader()) {
        stages_.load(steps);
        steps = {};
      }
    }
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      if constexpr (kConfig.is_invariant()) {
        const int key = work_.first_key(step) + stages_.first_own_key();
        const Scores own = score(score_function(key), stages_.acquire_k(step), key);
        Accumulator<16, kKeys> scores;
        const auto v = stages_.acquire_v(step, own, scores);
        add(scores, v);
      } else if (stages_.is_hidden(step)) {
        stages_.acquire(step);
      } else {
        const int key = work_.first_key(step);
        const auto function = score_function(key);
        const auto [k, v] = acquire(step);
        Scores scores = score(function, keys_of(k), key);
        add(scores, values_of(v));
      }
    }
    if constexpr (kKeepsFp8) interleave_columns(result.values);
    softmax.finish_split(result);
    if (kVariant.paged && stages_.has_met_missing_page()) result.spoil();
    return result;
  }

  template <class Layout>
  static __forceinline__ auto keys_of(SharedTile<Layout> k) {
    if constexpr (kKeepsFp8) {
      return WidenedRightTransposed<kElement, Layout>{k};
    } else {
      return as_right_transposed(k);
    }
  }

  template <class Layout>
  static __forceinline__ auto values_of(SharedTile<Layout> v) {
    if constexpr (kKeepsFp8) {
      return WidenedRight<kElement, Layout>{v};
    } else {
      return as_right(v);
    }
  }

  [[nodiscard]] __forceinline__ auto score_function(int key) const {
    return ScoreFunction<kElement, kVariant, Scores>(arguments_.problem, scalars_.get(),
                                                     work_.request, rows_.first_token(work_), key);
  }

  template <class Function, class Keys>
  [[nodiscard]] __forceinline__ Scores score(const Function& function, const Keys& k,
                                             int key) const {
    const Sequence& sequence = work_.request.own_sequence;
    const int token = rows_.first_token(work_);
    const Range unmasked = sequence.seen_by_all<kVariant>(
        {token, token + ceil_div(kConfig.tokens(), kConfig.row_warps())});
    Scores scores;
    scores.clear();
    Gemm<kElement, kDim, 32, false>::into(scores, queries_, k);
    function.apply_to(scores);
    if (!unmasked.covers({key, key + Scores::kColumns}))
      mask<kVariant>(scores, sequence, token, key);
    return scores;
  }

  /// A step's K and V. The rows that a mask hides from all of the warp's heads are cleared.
  __forceinline__ auto acquire(int step) {
    if constexpr (!kVariant.hides_keys()) return stages_.acquire(step);
    auto first_head = work_.request;
    first_head.head = rows_.heads().begin;
    const MaskedKeys<kElement, kVariant, kKeys, 32> hidden(
        arguments_.problem, first_head, work_.first_key(step), {0, first_head.own_sequence.queries},
        rows_.heads().end - first_head.head);
    const auto stage = stages_.acquire(step);
    hidden.clear(stage.k);
    hidden.clear(stage.v);
    ptx::sync_warp();
    return stage;
  }

  const Arguments& arguments_;
  const Rows& rows_;
  const WorkTile& work_;
  Stages stages_;
  typename Rows::Queries queries_;
  HeadScalars<kVariant> scalars_;
};

}  // namespace tileattn::device
