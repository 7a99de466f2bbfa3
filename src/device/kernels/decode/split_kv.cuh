// Attention of a few tokens over many keys, which is bound by memory. It runs on every GPU.
//
// Roles     Each warp works alone. Its rows are some tokens of the heads of one group, so their K
//           and V are read once. The warps of a team have the same keys of all KV heads, and so
//           read whole pages together. Every warp adds up the lengths to find its team's stretch.
// Shared    [ stages of K and V ] for each warp
// Barriers  None but the warp's own.
#pragma once

#include "device/attention/mask.cuh"
#include "device/attention/score_modifiers.cuh"
#include "device/attention/softmax.cuh"
#include "device/kernels/decode/stages.cuh"
#include "device/ptx/dependency.cuh"
#include "device/tile/gemm.cuh"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
class Decode {
 public:
  using Arguments = DecodeArguments;
  static constexpr int kThreads = 32 * kConfig.warps();
  static constexpr int kCtasPerSm = 2;

  static __forceinline__ void run(const Arguments& arguments) {
    const u32 own_warp = warp();
    const auto [partition, member] =
        arguments.partition_warps.divide(ptx::block_index() * kConfig.warps() + own_warp);
    const Rows rows(arguments, member);
    if (ptx::kMayStartEarly && partition < arguments.partitions)
      look_ahead(arguments, partition, rows.kv_head());

    ptx::wait_for_earlier_kernels();
    if (Job::Sample::kPacked && ptx::block_index() == 0) {
      if (ptx::thread_index() == 0) store_word(arguments.tiles_taken, 0);
      ptx::fence_between_kernels();
      ptx::sync_block();
    }
    ptx::let_later_kernels_start();
    if (partition >= arguments.partitions) return;
    Job::for_each(arguments, partition, [&](Job job) {
      job.request.turn_to(arguments.problem, rows.head_of(0));
      Decode(arguments, rows, job, own_warp).work();
      return true;
    });
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kKeys = kConfig.keys();
  static constexpr int kDim = kConfig.d_head;
  static_assert(kConfig.heads <= 8 || !differs_by_head(kVariant), "a lane then has one head");
  static_assert(kVariant.mask != Mask::per_key, "the lanes' heads differ, so they share no flags");

  using Job = DecodeJob<kConfig, kVariant>;
  using Rows = DecodeRows<kConfig, kVariant>;
  using Result = typename Rows::Result;

  /// To the masks and modifiers a row is its token.
  struct Scores : Accumulator<16, kKeys> {
    static __forceinline__ int row(int i, u32 own = lane()) { return Rows::token_of(i, own); }
  };

  static constexpr Variant peeking(Variant variant) {
    variant.peeks = true;
    return variant;
  }

  /// While the kernel before is still at work, brings into the L2 what will likely be the first
  /// keys and values. In a large batch the guess would take longer than it saves.
  static __forceinline__ void look_ahead(const Arguments& arguments, int partition, int kv_head) {
    const ForwardProblem& problem = arguments.problem;
    if (problem.ragged.batch_size > 32) return;
    DecodeJob<kConfig, peeking(kVariant)>::for_each(arguments, partition, [&](const auto& job) {
      const Range steps = job.stint.steps;
      const int end = job.first_key(min_of(steps.begin + 4, steps.end));
      for (int key = job.first_key(steps.begin) + static_cast<int>(lane()); key < end; key += 32) {
        const auto [page, row] = find_keys<1>(problem.pages, job.request, key);
#pragma unroll
        for (int column = 0; column < kDim && page >= 0; column += 64) {
          if (column < problem.dim) {
            ptx::prefetch_global(arguments.k.at(page, kv_head, row) + 2 * column);
          }
          if (column < problem.dim_v) {
            ptx::prefetch_global(arguments.v.at(page, kv_head, row) + 2 * column);
          }
        }
      }
      return false;
    });
  }

  __forceinline__ Decode(const Arguments& arguments, const Rows& rows, const Job& job, u32 own_warp)
      : arguments_(arguments),
        rows_(rows),
        job_(job),
        stages_(arguments, job, rows.kv_head(), own_warp),
        queries_(rows.load_queries(job)) {}

  __forceinline__ void work() {
    const Stint& stint = job_.stint;
    if constexpr (kConfig.has_fixed_splits) {
      work_piece_by_piece();
    } else if (const Result result = attend(stint.steps); stint.is_whole) {
      rows_.write(result.normalised(), job_);
    } else {
      rows_.leave_in_slot(result, job_, stint.slot);
    }
    stages_.finish();
    if (stint.steps.begin == 0 && rows_.has_first_head() && lane() == 0) {
      const KvSplits splits = stint.splits(job_.blocks.end - job_.blocks.begin);
      ptx::store_global(arguments_.splits + job_.ordinal * sizeof(KvSplits),
                        as_float(splits.first_slot), as_float(splits.count));
    }
  }

  __forceinline__ void work_piece_by_piece() {
    const Stint& stint = job_.stint;
    const bool adds_up = stint.steps.begin == 0;
    // Behind an opaque address a wide sum stays in local memory, and leaves the loop its registers.
    Result storage;
    Result& sum = kDim > 128 ? *ptx::opaque(&storage) : storage;
    sum.values.clear();
    int slot = stint.slot;
#pragma unroll 1
    for (int step = stint.steps.begin; step < stint.steps.end; step += stint.piece_steps) {
      const Result piece = attend({step, min_of(step + stint.piece_steps, stint.steps.end)});
      if (adds_up) {
        sum.add(piece);
      } else {
        rows_.leave_in_slot(piece, job_, slot++);
      }
    }
    if (stint.is_whole) {
      rows_.write(sum.normalised(), job_);
    } else if (adds_up) {
      rows_.leave_in_slot(sum, job_, slot);
    }
  }

  __forceinline__ Result attend(Range steps) {
    const ForwardProblem& problem = arguments_.problem;
    const Sequence& sequence = job_.request.own_sequence;
    const int token = job_.first_token;
    const Range clear = sequence.seen_by_all<kVariant>({token, token + kConfig.tokens()});
    OnlineSoftmax<kElement, Rows::kLaneRows, true> softmax(problem.scalars);
    Result result;
    result.values.clear();
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const int key = job_.first_key(step);
      const ScoreModifiers<kElement, kVariant, Scores> modifiers(problem, job_.request, token, key);
      const auto [k, v] = acquire(step);
      Scores scores;
      scores.clear();
      Gemm<kElement, kDim, 32, false>::into(scores, queries_, as_right_transposed(k));
      modifiers.apply_to(scores);
      if (!clear.covers({key, key + kKeys})) mask<kVariant>(scores, sequence, token, key);
      softmax.template update<false>(scores, result.values);
      Gemm<kElement, kKeys, 16, false>::into(result.values, to_operand<kElement>(scores),
                                             as_right(v));
    }
    softmax.finish_piece(result);
    if (kVariant.paged && stages_.has_met_missing_page()) result.spoil();
    if (kVariant.sinks && steps.begin == 0) result.add_sink(job_.request.read(problem.sinks));
    return result;
  }

  /// A step's K and V. The rows that a mask hides from all of the warp's heads are cleared.
  __forceinline__ auto acquire(int step) {
    if constexpr (!kVariant.hides_keys()) return stages_.acquire(step);
    auto first_head = job_.request;
    first_head.head = rows_.heads().begin;
    const MaskedKeys<kElement, kVariant, kKeys, 32> hidden(
        arguments_.problem, first_head, job_.first_key(step), {0, first_head.own_sequence.queries},
        rows_.heads().end - first_head.head);
    const auto stage = stages_.acquire(step);
    hidden.clear(stage.k);
    hidden.clear(stage.v);
    ptx::sync_warp();
    return stage;
  }

  const Arguments& arguments_;
  const Rows& rows_;
  const Job& job_;
  DecodeStages<kConfig, kVariant> stages_;
  typename Rows::Queries queries_;
};

}  // namespace tileattn::device
