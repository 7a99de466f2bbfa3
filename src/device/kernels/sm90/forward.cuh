// The forward pass on TMA and wgmma, in a persistent, warp-specialised kernel.
//
// Roles     Warpgroup 0 holds the producer, which schedules the work tiles, and in a ragged batch
//           up to three warps that load K and V. With e4m3 GEMMs, one or two transpose V. Each
//           other warpgroup is a consumer, and owns 64 queries of the tile. Keys are walked
//           backwards. The two blocks of a cluster work on tiles with the same keys: one multicasts
//           K, the other V. If the variant is folded, the rows divide among several heads, as its
//           Folding says.
// Shared    [ K stages ][ V stages ][ Q stages ][ staging for each warp's O ][ retry log ]
//           [ mbarriers ][ mailbox ], as its SharedPlan says
// Barriers  Work tiles, Q, K and V each pass through a Ring. With `pingpong`, consumer i waits on
//           barrier i + 1 for its turn to start GEMMs, so that the others' softmax runs meanwhile.
//           Each consumer has one more barrier, for its vote on whether its rows are flat.
// A step    runs O += P V for the block before and S = Q Kᵀ for this one, then turns S into P. That
//           goes on across tiles: a tile is written while the next one's first S is made.
#pragma once

#include "device/attention/dropout.cuh"
#include "device/attention/score_function.cuh"
#include "device/kernels/sm90/forward_producer.cuh"
#include "device/kernels/sm90/fp8_segments.cuh"
#include "device/kernels/sm90/hidden_values.cuh"
#include "device/kernels/sm90/key_loader.cuh"
#include "device/kernels/sm90/output_staging.cuh"
#include "device/kernels/sm90/producer_loads.cuh"
#include "device/kernels/sm90/softmax.cuh"
#include "device/kernels/sm90/value_transposer.cuh"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device {
namespace hopper {

template <auto kConfig, Variant kVariant>
class ForwardConsumer : WarpRows<kConfig, kVariant> {
  using Base = WarpRows<kConfig, kVariant>;
  using Base::first_query, Base::own_queries, Base::problem_, Base::warp_, Base::work_;
  using Traits = ForwardTraits<kConfig, kVariant>;
  using WorkTile = typename Traits::WorkTile;
  using Staging = OutputStaging<kConfig, kVariant>;
  using Output = typename Staging::Output;

 public:
  using SegmentStorage = typename Staging::SegmentStorage;

  /// `warp` counts among the consumers.
  __forceinline__ ForwardConsumer(const HopperForwardArguments& arguments, int warp,
                                  SegmentStorage& storage, HeadScalars<kVariant>& scalars)
      : Base(arguments, warp),
        arguments_(arguments),
        cluster_size_(Traits::cluster_size(arguments)),
        q_(shared_.q(kVariant.folded ? 0 : warp / 4)),
        scalars_(scalars),
        softmax_(scalars.get()),
        storage_(storage) {}

  __forceinline__ void run() {
    work_ = shared_.mailbox.receive();
    if (!work_.exists()) return;
    if (warp_ / 4 == Traits::kConsumers - 1) pass_turn();

    Scores scores;
    begin(scores);
    while (true) {
      attend(scores);
      const WorkTile next = shared_.mailbox.receive();
      if (!next.exists()) {
        start_pv();
        finish_pv<0>();
        write();
        if (!Traits::kRetries || !(work_ = shared_.mailbox.receive()).exists()) return;
        begin(scores);
        continue;
      }
      clear_hidden_k(next, next.first_block());
      load_mask(next, next.first_block());
      take_turn();
      start_pv();
      acquire_q();
      start_qk(scores);
      pass_turn();
      release_loaded_q();
      finish_pv<1>();
      write();
      work_ = next;
      scalars_.load(work_.tile.batch, work_.tile.head);
      finish_qk<0>(scores, work_.first_block());
    }
  }

 private:
  static constexpr Element kElement = Traits::kElement;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kFp8SegmentBlocks = kFp8SegmentKeys / kKeys;
  static constexpr Range kAllColumns{0, kKeys};

  using HiddenValues = hopper::HiddenValues<kConfig, kVariant>;
  using Gemm = WarpgroupGemm<Traits::kOperand>;
  using Scores = Accumulator<16, kKeys>;
  using Function = ScoreFunction<kElement, kVariant, Scores>;
  using Segments = typename OneOf<Traits::kIsFp8, Fp8Segments<Output>,
                                  FinishedSegments<kVariant.invariant, kKeys, Output>>::Type;
  using Softmax = ForwardSoftmax<Traits::kOperand, Scores>;

  /// ALiBi's rows are never flat, and beside the other features the maxima cost little.
  /// A max that lags could not be returned.
  static constexpr bool kMayBeFlat = !kVariant.invariant && !kVariant.alibi && !kVariant.dropout &&
                                     kVariant.bias == Bias::none && !kVariant.max_scores &&
                                     kVariant.mask != Mask::per_score;
  /// So many flat blocks of the FP8 forward do not pay for the change.
  static constexpr int kUnpaidBlocks = Traits::kIsFp8 ? 768 / kKeys : 0;
  /// Three warpgroups hide a flat softmax anyway.
  static constexpr bool kOverlapsFlat = kConfig.overlap && Traits::kConsumers == 2;
  /// Without `overlap`. A narrower output's products all hide among the exponentials.
  static constexpr bool kSkipsRescaling = Traits::kValueDim > kKeys;

  /// Makes the first scores of a work tile that follows no other.
  __forceinline__ void begin(Scores& scores) {
    clear_hidden_k(work_, work_.first_block());
    load_mask(work_, work_.first_block());
    take_turn();
    acquire_q();
    start_qk(scores);
    pass_turn();
    release_loaded_q();
    scalars_.load(work_.tile.batch, work_.tile.head);
    finish_qk<0>(scores, work_.first_block());
  }

  /// From the scores of the tile's first block to the P of its last.
  __forceinline__ void attend(Scores& scores) {
    this->take_own_head();
    HiddenValues::clear_first(work_, shared_, warp_);
    overwrites_output_ = true;
    softmax_.restart();
    score_function(work_.first_block()).apply_to(scores);
    if (begins_unmasked()) {
      p_ = softmax_.template update<true>(scores, output_);
    } else {
      masked_softmax<true>(scores, work_.first_block());
    }
    end_step(work_.first_block());

    work_.for_each_later_run(
        [&](int block) {
          load_mask(work_, block);
          multiply<false>(scores, block);
          masked_softmax<false>(scores, block);
          end_step(block);
        },
        [&](Range blocks) { attend_unmasked(scores, blocks); });
    HiddenValues::clear_last(work_, shared_, warp_);
    if constexpr (!kConfig.q_in_registers) q_.advance();
  }

  /// It never says so where few tiles do, which spares a copy of the softmax.
  [[nodiscard]] __forceinline__ bool begins_unmasked() const {
    if constexpr (kVariant.causal || kVariant.listed) {
      return false;
    } else {
      return work_.unmasked.holds(work_.first_block());
    }
  }

  /// Exact maxima come first, and stay unless the warpgroup finds its rows flat. They return for
  /// key 0, which is often a sink.
  __forceinline__ void attend_unmasked(Scores& scores, Range blocks) {
    const int last_flat = max_of(blocks.begin, 1);
    int run = first_exact_run();
#pragma unroll 1
    for (int block = blocks.end;; run *= 4) {
      const bool votes = kMayBeFlat && block - run > last_flat + kUnpaidBlocks;
      const int last_exact = votes ? block - run : blocks.begin;
      attend_exactly(scores, {last_exact, block});
      if (!votes) return;
      block = last_exact;
      const bool is_sharp = !softmax_.is_flat(keys_from(block));
      if (ptx::any_named(2 + Traits::kConsumers + warp_ / 4, kWarpgroupThreads, is_sharp)) continue;
      softmax_.set_limits(keys_from(block));
#pragma unroll 1
      do {
        multiply<kOverlapsFlat>(scores, --block);
        if (Traits::kIsFp8 && (block + 1 == last_exact || begins_segment(block))) [[unlikely]] {
          fix_fp8_max(scores, block);
        }
        p_ = softmax_.update_flat(scores, output_, await_pv<kOverlapsFlat>(),
                                  [&] { return keys_from(block); });
        end_step(block);
      } while (block > last_flat);
      if (block == blocks.begin) return;
    }
  }

  /// Each flat segment takes its max from its first block. An exact P for that block's largest
  /// score takes as much from the error as the exact maxima of a long row would.
  __forceinline__ void fix_fp8_max(const Scores& scores, int block) {
    if (begins_segment(block)) softmax_.restart();
    const auto factors = softmax_.make_room(scores);
    softmax_.set_limits(keys_from(block));
    Gemm::template finish<0>(output_);
    if (!begins_segment(block)) factors.apply(output_);
  }

  /// The unmasked blocks that even flat rows take exactly, which keeps their error within 3% of
  /// what exact maxima give. Long rows need none but for the vote. Nor do the rows of a causal
  /// triangle, whose short rows have most of its error.
  [[nodiscard]] __forceinline__ int first_exact_run() const {
    Range blocks = work_.blocks;
    if constexpr (!kVariant.listed) blocks = work_.unmasked;
    const int keys = (blocks.end - blocks.begin) * kKeys;
    const bool is_triangle = kVariant.causal && work_.tile.sequence(problem_).offset <= 0;
    if (is_triangle || keys > 6000 || Traits::kIsFp8) return ceil_div(128, kKeys);
    return Range{1400, 3600}.holds(keys) ? ceil_div(512, kKeys) : ceil_div(256, kKeys);
  }

  __forceinline__ void attend_exactly(Scores& scores, Range blocks) {
    typename Softmax::Factors owed{};  // with `overlap`, to an output that P V was still adding to
    int block = blocks.end;
#pragma unroll 1
    do {
      multiply<kConfig.overlap>(scores, --block, owed);
      owed = softmax_.raise_max(scores);
      if constexpr (!kConfig.overlap && kSkipsRescaling) owed.apply_where_due(output_);
      p_ = softmax_.probabilities(scores, output_, await_pv<kConfig.overlap>());
      if constexpr (!kConfig.overlap && !kSkipsRescaling) owed.apply(output_);
      end_step(block);
    } while (block > blocks.begin);
    if constexpr (kConfig.overlap) owed.apply_where_due(output_);
  }

  /// About how many keys the warp's rows have seen once they are through a block.
  [[nodiscard]] __forceinline__ float keys_from(int block) const {
    if constexpr (kVariant.listed) return static_cast<float>((work_.blocks.end - block) * kKeys);
    const auto [first, end] = own_queries().queries();
    const int last =
        work_.tile.sequence(problem_).template seen_by<kVariant>((first + end) / 2).end;
    const int keys = min_of(last, work_.first_key(work_.blocks.end)) - work_.first_key(block);
    const int summed = Traits::kIsFp8 ? (keys - 1) % (kFp8SegmentBlocks * kKeys) + 1 : keys;
    return static_cast<float>(max_of(summed, kKeys));
  }

  /// A mask replaces the scores of a hidden key, but a bias of -inf is added to them.
  __forceinline__ void clear_hidden_k(const WorkTile& work, int block) const {
    if constexpr (kVariant.bias != Bias::none) clear_hidden(work, shared_.k, block);
  }
  template <class Tiles>
  __forceinline__ void clear_hidden(const WorkTile& work, const Tiles& tiles, int block) const {
    Traits::Retries::template clear_hidden<kElement, kVariant>(work, problem_, tiles,
                                                               work.first_key(block));
  }

  /// Makes this block's scores, and adds the last block's P V to the output. With kOverlaps that
  /// goes on until await_pv() is called, and the output first gets what it is `owed`.
  template <bool kOverlaps>
  __forceinline__ void multiply(Scores& scores, int block,
                                const typename Softmax::Factors& owed = {}) {
    clear_hidden_k(work_, block);
    const Function function = score_function(block);
    take_turn();
    if constexpr (kOverlaps) {
      start_qk(scores);
      owed.apply_where_due(output_);
      start_pv();
      pass_turn();
      finish_qk<1>(scores, block);
      if (begins_segment(block)) [[unlikely]] {
        Gemm::template finish<0>(output_);
        end_segment();
      }
    } else {
      start_pv();
      start_qk(scores);
      pass_turn();
      finish_pv<1>();
      if (Traits::kIsFp8 && begins_segment(block)) [[unlikely]] {
        end_segment();
      }
      finish_qk<0>(scores, block);
      if (kVariant.invariant && begins_segment(block)) [[unlikely]] {
        end_segment();
      }
    }
    function.apply_to(scores);
  }

  /// Those of the FP8 forward count from the tile's first block.
  [[nodiscard]] __forceinline__ bool begins_segment(int block) const {
    if constexpr (Traits::kIsFp8) {
      return static_cast<u32>(work_.first_block() - block) % kFp8SegmentBlocks == 0;
    } else {
      return Segments::begin_with(work_, block);
    }
  }

  __forceinline__ void end_segment() {
    Staging::reclaim();
    segments_.add(softmax_, output_, staging().place_of_segments(storage_));
    if constexpr (Traits::kIsFp8) overwrites_output_ = true;
  }

  /// What the softmax takes after such a step.
  template <bool kOverlaps>
  __forceinline__ auto await_pv() {
    if constexpr (kOverlaps) {
      return [this] { finish_pv<0>(); };
    } else {
      return PvHasEnded{};
    }
  }

  /// For the next masked_softmax().
  __forceinline__ void load_mask(const WorkTile& work, int block) {
    if constexpr (kVariant.listed) mask_ = {problem_, work.tile, work.list[block].code, warp_};
  }

  template <bool kFirstBlock>
  __forceinline__ void masked_softmax(Scores& scores, int block) {
    Range seen = kAllColumns;
    if constexpr (kVariant.listed) {
      mask_.apply_to(scores, problem_, work_.tile, first_query(), work_.first_key(block));
    } else {
      seen = mask_edges<kVariant>(scores, work_.tile.sequence(problem_), own_queries(),
                                  work_.first_key(block));
    }
    p_ = {};
    if (seen.meets(kAllColumns)) p_ = softmax_.template update<kFirstBlock>(scores, output_, seen);
  }

  /// Once a block's P is made.
  __forceinline__ void end_step(int block) {
    if constexpr (kVariant.dropout) {
      DropoutMask<Scores>(problem_, work_.tile, first_query(), work_.first_key(block)).apply_to(p_);
    }
    if constexpr (Traits::kRetries) clear_hidden(work_, shared_.v, block);
  }

  __forceinline__ void acquire_q() {
    q_shared_ = q_.acquire().from_row(kVariant.folded ? warp_ / 4 * kWarpgroupRows : 0);
    if constexpr (kConfig.q_in_registers)
      q_registers_ = left_operand<Traits::kDim>(q_shared_, warp_ % 4);
  }

  __forceinline__ void release_loaded_q() {
    if constexpr (kConfig.q_in_registers) {
      q_.release();
      q_.advance();
    }
  }

  __forceinline__ void start_qk(Scores& scores) {
    const auto k = shared_.k.acquire();
    if constexpr (kConfig.q_in_registers) {
      Gemm::start_product(scores, q_registers_, k);
    } else {
      // Or the descriptors of Q would each take registers through the loop.
      q_shared_.address = ptx::afresh(q_shared_.address);
      Gemm::start_product(scores, q_shared_, k);
    }
  }

  __forceinline__ void start_pv() {
    Gemm::start_adding(output_, p_, shared_.values().acquire(), overwrites_output_);
    overwrites_output_ = false;
  }

  template <int kLaterGemms>
  __forceinline__ void finish_qk(Scores& scores, int block) {
    Gemm::template finish<kLaterGemms>(scores);
    release(shared_.k);
    if constexpr (!kConfig.q_in_registers) q_.release(block == work_.last_block());
  }

  template <int kLaterGemms>
  __forceinline__ void finish_pv() {
    Gemm::template finish<kLaterGemms>(output_);
    if constexpr (Traits::kIsFp8) {
      shared_.transposed_v.release();
      shared_.transposed_v.advance();
    } else {
      release(shared_.v);
    }
  }

  template <class Tiles>
  __forceinline__ void release(Tiles& tiles) const {
    if constexpr (Traits::kMayMulticast) {
      tiles.release_in_cluster(cluster_size_);
    } else {
      tiles.release();
    }
    tiles.advance();
  }

  __forceinline__ void write() {
    segments_.hand_back(softmax_, output_, [&] { return staging().place_of_segments(storage_); });
    if constexpr (kVariant.folded) {
      if (const bool is_idle = work_.heads <= 0; is_idle || work_.slot >= 0) {
        if constexpr (Traits::kRetries) shared_.retries.report(work_, output_, warp_);
        if (!is_idle) this->write_split(softmax_, output_);
        return;
      }
    }
    RowResult results[Output::kLaneRows];
    const auto sink_of = [&](int i) { return this->sink_of(i); };
    softmax_.template finish<kVariant.sinks>(output_, results, sink_of,
                                             scalars_.gain() * dropout_gain<kVariant>(problem_));
    if constexpr (Traits::kRetries) shared_.retries.report(work_, output_, warp_);
    write_results(output_, results, staging(), problem_, work_.tile, first_query(),
                  this->own_rows(), Below{problem_.dim_v});
  }

  __forceinline__ void take_turn() const {
    if constexpr (kConfig.pingpong) ptx::sync_named(1 + warp_ / 4, 2 * kWarpgroupThreads);
  }

  __forceinline__ void pass_turn() const {
    const int next = warp_ / 4 == Traits::kConsumers - 1 ? 0 : warp_ / 4 + 1;
    if constexpr (kConfig.pingpong) ptx::arrive_named(1 + next, 2 * kWarpgroupThreads);
  }

  [[nodiscard]] __forceinline__ Staging staging() const { return {arguments_, shared_, warp_}; }
  [[nodiscard]] __forceinline__ Function score_function(int block) const {
    return {problem_, scalars_.get(), work_.tile, first_query(), work_.first_key(block)};
  }

  const HopperForwardArguments& arguments_;
  u32 cluster_size_;
  typename Traits::Shared shared_;
  typename Traits::QPipeline q_;
  SharedTile<typename Traits::QLayout> q_shared_;
  OperandOf<Traits::kOperand, 16, Traits::kDim> q_registers_;
  OperandOf<Traits::kOperand, 16, kKeys> p_;
  ListedMask<Scores, 4 * Traits::kConsumers> mask_;
  HeadScalars<kVariant>& scalars_;
  Softmax softmax_;
  SegmentStorage& storage_;
  Segments segments_;
  Output output_{};
  bool overwrites_output_ = false;  // the next P V does
};

}  // namespace hopper

template <auto kConfig, Variant kVariant>
struct HopperForward {
  static_assert(hopper::broken_rule(kConfig) == nullptr, "the config breaks a rule");

  using Arguments = HopperForwardArguments;
  static constexpr int kThreads = hopper::threads(kConfig);
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    using Traits = hopper::ForwardTraits<kConfig, kVariant>;
    if (ptx::thread_index() == 0)
      typename Traits::Shared().initialise(Traits::cluster_size(arguments));
    if constexpr (kVariant.folded) typename Traits::Shared().clear_spare_q(arguments.folding);
    if constexpr (Traits::kMayMulticast) {
      ptx::sync_cluster();
    } else {
      ptx::sync_block();
    }

    // NVRTC would not inline the largest variants, and a call serialises their wgmmas.
    hopper::take_roles<Traits::kConsumers, Traits::kLentRegisters>(
        [&](int warp) __attribute__((always_inline)) {
          if (warp == 0) {
            using Loads = hopper::ProducerLoads<kConfig, kVariant>;
            hopper::ForwardProducer<Traits, kVariant, Loads>(arguments).run();
          } else if (warp >= 4 - Traits::kTransposers && Traits::kIsFp8) {
            if constexpr (Traits::kIsFp8)
              hopper::transpose_values<kConfig, kVariant>(arguments, 3 - warp);
          } else if constexpr (Traits::kLoaders > 0) {
            if (warp <= Traits::kLoaders)
              hopper::KeyLoader<kConfig, kVariant>(arguments, warp - 1).run();
          }
        },
        [&](int warp) __attribute__((always_inline)) {
          using Consumer = hopper::ForwardConsumer<kConfig, kVariant>;
          typename Consumer::SegmentStorage storage;
          HeadScalars<kVariant> scalars(arguments.problem);
          Consumer(arguments, warp, storage, scalars).run();
          hopper::OutputStaging<kConfig, kVariant>::finish();
        });
  }
};

}  // namespace tileattn::device
