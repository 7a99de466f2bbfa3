// The forward pass for heads of 512 columns, and for latent attention, whose keys have 576.
//
// A tile of 64 rows has an output that fills half an SM's registers, and a Q that would leave
// shared memory only two stages of keys. So one warpgroup holds Q, and the other most of O.
//
// Roles     Warpgroup 0 holds the producer, which schedules the work tiles, and three loader warps.
//           Warpgroup 1 makes S = Q Kᵀ and the softmax, passes P on, and has the first 64 columns
//           of O. Warpgroup 2 has the other 448. Keys are walked backwards. The two blocks of a
//           cluster work on tiles with the same keys, and each multicasts half of them.
// Shared    [ 3 stages ][ the rest of Q ][ stages' notes ][ mailbox ][ retry log ][ mbarriers ]
//           A stage holds a work tile's Q, or a block's K and then its V and P. If the variant is
//           latent, V is there already. The output leaves through the last block's stage.
// Barriers  Each Event of a stage has an mbarrier. Each consumer warpgroup has a named barrier.
// A step    P goes on only as the next Q Kᵀ ends, so P V has the tensor cores during the softmax.
#pragma once

#include "device/attention/score_function.cuh"
#include "device/kernels/sm90/forward_producer.cuh"
#include "device/kernels/sm90/roles.cuh"
#include "device/kernels/sm90/wide/held_tile.cuh"
#include "device/kernels/sm90/wide/loader.cuh"
#include "device/kernels/sm90/wide/output_columns.cuh"
#include "device/kernels/sm90/wide/prefetch.cuh"

namespace tileattn::device {
namespace hopper::wide {

template <auto kConfig, Variant kVariant>
class ScoreWarp : public OutputColumns<kConfig, kVariant, 0, kScorerColumns> {
  using Base = OutputColumns<kConfig, kVariant, 0, kScorerColumns>;
  using Base::first_query, Base::kElement, Base::output_, Base::problem_, Base::shared_,
      Base::softmax_, Base::warp_, Base::work_;
  using typename Base::Gemm, typename Base::Segments, typename Base::Stages, typename Base::Traits;

 public:
  using Base::Base;

  __forceinline__ void run() {
    Stages& stage = shared_.stages;
    for (; this->receive(); stage.advance()) {
      const auto q = take_q();
      int block = work_.first_block();
      Scores scores;
      multiply(scores, q, block, []() {});
      softmax_.restart();
      bool overwrites = true;
#pragma unroll 1
      while (true) {
        store_p(scores, block);
        this->clear_hidden_values(stage, block);
        if (block == work_.last_block()) break;
        const Stages last = stage;
        if constexpr (kDelaysPv) {
          multiply(scores, q, --block, [&]() { pass_on(last, overwrites); });
          this->release(last);
        } else {
          pass_on(last, overwrites);
          Gemm::template finish<0>(output_);
          this->release(last);
          multiply(scores, q, --block, []() {});
        }
        overwrites = Segments::begin_with(work_, block);
        if (overwrites) [[unlikely]] {
          this->end_segment();
        }
      }
      pass_on(stage, overwrites);
      Gemm::template finish<0>(output_);
      this->write(stage);
    }
  }

 private:
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kDim = Traits::kDim;
  static constexpr int kHeldColumns = kDim - Stages::kPanelColumns;
  /// Where keys are widened, the loaders need the stage at once.
  static constexpr bool kDelaysPv = !Traits::kWidens;

  using Scores = Accumulator<16, kKeys>;

  __forceinline__ auto take_q() const {
    const Stages& stage = shared_.stages;
    stage.wait_for(Event::keys);
    stage.signal(Event::p);
    signal_scores();
    const auto q =
        hold<kHeldColumns>(stage.template tile<kDim>(), Stages::rest_of_q().address, warp_);
    this->release(stage);
    return q;
  }

  /// Moves on to the block's stage and makes its scores. It calls late() towards the end of that
  /// GEMM, about as long before it as the other warpgroup needs to start its own.
  template <class Q, class Late>
  __forceinline__ void multiply(Scores& scores, const Q& q, int block, Late late) {
    Stages& stage = shared_.stages;
    stage.advance();
    const auto k = stage.template tile<kDim>();
    stage.wait_for(Event::keys);
    // A mask replaces the scores of a hidden key, but a bias of -inf is added to them.
    if constexpr (kVariant.bias != Bias::none) this->clear_hidden(k, block);
    Gemm::start_product(scores, q, k, [&](int column) {
      if (column == kHeldColumns) late();
    });
    Gemm::template finish<0>(scores);
    pin(output_);
    signal_scores();
  }

  __forceinline__ void pass_on(const Stages& stage, bool overwrites) {
    stage.signal(Event::p);
    this->start_pv(stage, overwrites);
  }

  __forceinline__ void signal_scores() const {
    if constexpr (!kVariant.latent)
      shared_.stages.template signal<Traits::kMayMulticast>(Event::scores, this->cluster_size_);
  }

  __forceinline__ void store_p(Scores& scores, int block) {
    const Stages& stage = shared_.stages;
    const int first_key = work_.first_key(block);
    ScoreFunction<kElement, kVariant, Scores>(problem_, this->scalars_.get(), work_.tile,
                                              first_query(), first_key)
        .apply_to(scores);
    if constexpr (kVariant.listed) {
      ListedMask<Scores, 4>(problem_, work_.tile, work_.list[block].code, warp_)
          .apply_to(scores, problem_, work_.tile, first_query(), first_key);
    } else if (!kVariant.sparse && !work_.is_unmasked(block)) {
      mask_columns<kVariant>(scores, work_.tile.sequence(problem_), this->own_queries(), first_key,
                             {0, kKeys});
    }
    if (kVariant.sparse || (kVariant.paged && block == work_.last_block())) mask_entries(scores);
    auto p = softmax_.template update<false>(scores, output_);
    if constexpr (kVariant.dropout)
      DropoutMask<Scores>(problem_, work_.tile, first_query(), first_key).apply_to(p);
    // The other warps may still be reading columns of K that this one is about to change.
    if constexpr (kDim > Traits::kValueDim) ptx::sync_named(Base::kBarrier, kWarpgroupThreads);
    store(stage.p().from_row(16 * warp_), p);

    const bool needs_sums = block == work_.last_block() || Segments::begin_with(work_, block - 1);
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const float sum = needs_sums ? softmax_.state_of(i).sum : 0;
      if (lane() % 4 == 0)
        ptx::store_shared(this->own_state(stage, i), softmax_.running_max(i), sum);
    }
    ptx::fence_shared_for_async();
    ptx::sync_warp();
  }

  /// The loaders take the groups of 8 entries in turn.
  __forceinline__ void mask_entries(Scores& scores) const {
    const Chunk hidden = ptx::load_shared(shared_.stages.hidden());
    const u32 any = hidden.pairs[0] | hidden.pairs[1] | hidden.pairs[2];
    if (any == 0) [[likely]] {
      return;
    }
    const bool is_bad = (any & Traits::kBadTile) != 0;
    const u32 own = Scores::column(0, lane_afresh());
    if constexpr (kVariant.sparse)
      for_each_entry<Scores>([&](int i, int j) {
        const int group = j / 2;
        const u32 bits = hidden.pairs[group % kLoaders] >> own;
        if ((bits & 1U << (group / kLoaders * 8 + j % 2)) != 0) scores(i, j) = -ptx::infinity();
      });
    if (is_bad) scores(0, 0) = scores(1, 0) = as_float(kNanBits);
  }
};

template <auto kConfig, Variant kVariant>
class ValueWarp : public OutputColumns<kConfig, kVariant, kScorerColumns, kOtherColumns> {
  using Base = OutputColumns<kConfig, kVariant, kScorerColumns, kOtherColumns>;
  using Base::output_, Base::softmax_, Base::work_;
  using typename Base::Gemm, typename Base::Output, typename Base::Segments, typename Base::Stages,
      typename Base::Traits;

 public:
  using Base::Base;

  __forceinline__ void run() {
    Stages& stage = this->shared_.stages;
    for (; this->receive(); stage.advance()) {
      skip_q(stage);
      bool overwrites = true;
      int block = work_.blocks.end;
#pragma unroll 1
      do {
        this->release(stage);
        stage.advance();
        if constexpr (Traits::kSharedColumns > 0) widen_ahead(stage, block - 1);
        stage.wait_for(Event::p);
        follow_maxima(stage, overwrites);
        this->clear_hidden_values(stage, --block);
        this->start_pv(stage, overwrites);
        Gemm::template finish<0>(output_);
        overwrites = Segments::begin_with(work_, block - 1) && block > work_.last_block();
        if (overwrites) [[unlikely]] {
          take_states(stage);
          this->end_segment();
        }
      } while (block > work_.last_block());
      take_states(stage);
      this->write(stage);
    }
    ptx::wait_for_bulk_writes();
  }

 private:
  /// Some thread must wait for each phase of an mbarrier, also where nothing depends on it.
  static __forceinline__ void skip_q(const Stages& stage) {
    stage.wait_for(Event::p);
    if constexpr (!kVariant.latent) stage.wait_for(Event::scores);
    if constexpr (!kVariant.latent || Traits::kWidens) stage.wait_for(Event::values);
  }

  /// Its share of the next block, during the scores of this one. The first has no such turn before.
  __forceinline__ void widen_ahead(Stages stage, int block) const {
    const int last = max_of(block - 1, work_.last_block());
    if (block != work_.first_block()) {
      stage.advance();
      --block;
    }
#pragma unroll 1
    for (; block >= last; --block, stage.advance()) {
      stage.wait_for(Event::values);
#pragma unroll 1
      for (int row = 0; row < 16; row += Traits::kGroupRows)
        Traits::template widen<Traits::kSharedColumns>(stage, 16 * this->warp_ + row, 0);
      ptx::fence_shared_for_async();
      ptx::sync_warp();
      stage.signal(Event::keys);
    }
  }

  __forceinline__ void follow_maxima(const Stages& stage, bool is_first) {
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      const float old = max_[i];
      max_[i] = load_shared_number(this->own_state(stage, i));
      if (!is_first && ptx::any_lane(max_[i] > old))
        output_.scale_row(i, ptx::exp2((old - max_[i]) * softmax_.unit()));
    }
  }

  __forceinline__ void take_states(const Stages& stage) {
    SoftmaxState states[Output::kLaneRows];
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i)
      ptx::load_shared(this->own_state(stage, i), states[i].max, states[i].sum);
    softmax_.resume(states);
  }

  float max_[Output::kLaneRows]{};
};

template <class Consumer, Variant kVariant>
__forceinline__ void consume(const HopperForwardArguments& arguments, int warp) {
  typename Consumer::SegmentStorage storage;
  HeadScalars<kVariant> scalars(arguments.problem);
  Consumer(arguments, warp, storage, scalars).run();
}

}  // namespace hopper::wide

template <auto kConfig, Variant kVariant>
struct HopperWideForward {
  static_assert(hopper::broken_rule(kConfig) == nullptr, "the config breaks a rule");

  using Arguments = HopperForwardArguments;
  static constexpr int kThreads = hopper::threads(kConfig);
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    namespace wide = hopper::wide;
    using Traits = wide::Traits<kConfig, kVariant>;
    if (ptx::thread_index() == 0)
      typename Traits::Shared().initialise(Traits::cluster_size(arguments));
    if constexpr (Traits::kMayMulticast) {
      ptx::sync_cluster();
    } else {
      ptx::sync_block();
    }

    hopper::take_wide_roles<kProducerRegisters>(
        [&](int warp) __attribute__((always_inline)) {
          if (warp == 0) {
            hopper::ForwardProducer<Traits, kVariant, hopper::LeftToLoaders>(arguments).run();
          } else {
            wide::Loader<kConfig, kVariant>(arguments, warp - 1).run();
          }
        },
        [&](int warp) __attribute__((always_inline)) {
          wide::consume<wide::ScoreWarp<kConfig, kVariant>, kVariant>(arguments, warp);
        },
        [&](int warp) __attribute__((always_inline)) {
          if constexpr (kVariant.paged && kVariant.latent && !kVariant.sparse)
            wide::prefetch_keys<Traits::kElement, kVariant>(arguments);
          wide::consume<wide::ValueWarp<kConfig, kVariant>, kVariant>(arguments, warp);
        });
  }

 private:
  /// The first warpgroup needs the others for a wider Q, or for its score function.
  static constexpr int kProducerRegisters =
      kConfig.d_head == kLargestHeadDim || kVariant.scores_differ_by_head() ? 24 : 40;
};

}  // namespace tileattn::device
