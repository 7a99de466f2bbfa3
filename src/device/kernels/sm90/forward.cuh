// The forward pass on TMA and wgmma. One thread block stays on each SM and works through tiles.
//
// Roles     Warpgroup 0 holds the producer, one thread that starts every copy. Each other warpgroup
//           is a consumer, and owns 64 queries of the tile. Keys are walked backwards. The two
//           blocks of a cluster work on tiles with the same keys: one fetches K for both, one V.
// Shared    [ K stages ][ V stages ][ Q stages ][ a panel of O for each warp ][ retry log ]
//           [ mbarriers ][ jobs ]
// Barriers  Jobs, Q, K and V each pass through a Ring. With `pingpong`, consumer i waits on barrier
//           i + 1 for its turn to start GEMMs, so that the others' softmax runs meanwhile.
// A step    runs O += P V for the block before and S = Q Kᵀ for this one, then turns S into P. That
//           goes on across tiles: a tile is written while the next one's first S is made.
#pragma once

#include "device/attention/dropout.cuh"
#include "device/attention/epilogue.cuh"
#include "device/attention/mask.cuh"
#include "device/attention/optimistic_softmax.cuh"
#include "device/attention/score_modifiers.cuh"
#include "device/kernels/sm90/forward_producer.cuh"
#include "device/ptx/bulk.cuh"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device {
namespace hopper {

template <auto kConfig, Variant kVariant>
class ForwardConsumer {
  using Plan = ForwardPlan<kConfig, kVariant>;
  using Job = typename Plan::Job;

 public:
  /// `warp` counts among the consumers.
  __forceinline__ ForwardConsumer(const HopperForwardArguments& arguments, int warp)
      : problem_(arguments.problem),
        cluster_size_(Plan::cluster_size(arguments)),
        warp_(warp),
        q_(shared_.q(warp / 4)),
        softmax_(arguments.problem.scalars) {}

  __forceinline__ void run() {
    job_ = shared_.jobs.receive();
    if (!job_.exists()) return;
    if (warp_ / 4 == Plan::kConsumers - 1) pass_turn();

    Scores scores;
    begin(scores);
    while (true) {
      attend(scores);
      const Job next = shared_.jobs.receive();
      if (!next.exists()) {
        start_pv();
        finish_pv<0>();
        write();
        if (!Plan::kRetries || !(job_ = shared_.jobs.receive()).exists()) return;
        begin(scores);
        continue;
      }
      scrub_k(next, next.first_block);
      take_turn();
      start_pv();
      acquire_q();
      start_qk(scores);
      pass_turn();
      finish_pv<1>();
      write();
      job_ = next;
      finish_qk<0>(scores, job_.first_block);
    }
  }

 private:
  static constexpr Element kElement = Plan::kElement;
  static constexpr int kKeys = Plan::kKeys;
  static constexpr Range kAllColumns{0, kKeys};

  using Gemm = WarpgroupGemm<kElement>;
  using Scores = Accumulator<16, kKeys>;
  using Output = Accumulator<16, Plan::kValueDim>;
  using Modifiers = ScoreModifiers<kElement, kVariant, Scores>;

  /// Makes the first scores of a job that follows no other.
  __forceinline__ void begin(Scores& scores) {
    scrub_k(job_, job_.first_block);
    take_turn();
    acquire_q();
    start_qk(scores);
    pass_turn();
    finish_qk<0>(scores, job_.first_block);
  }

  /// From the scores of the tile's first block to the weights of its last.
  __forceinline__ void attend(Scores& scores) {
    if constexpr (kVariant.paged) {
      const int end = visible_in(job_.first_block).end;
      clear_values({end, round_up(end, kPageRun)});
    }
    output_.clear();
    softmax_.restart();
    modifiers(job_.first_block).apply_to(scores);
    is_seeded_ = !kVariant.causal && job_.clear_blocks.holds(job_.first_block);
    if (is_seeded_) {
      softmax_.seed(scores, kAllColumns);
      weigh<true>(scores, kAllColumns, job_.first_block);
    } else {
      weigh_at_edge(scores, job_.first_block);
    }
    scrub_v(job_.first_block);

    Range blocks{job_.lowest_block(), job_.first_block};
#pragma unroll 1
    for (int lap = 0; lap < (Plan::kStartsAtDiagonal ? 2 : 1); ++lap) {
      walk_back(scores, blocks);
      blocks = {job_.first_block + 1, job_.blocks.end};
    }
    if constexpr (kVariant.paged) {
      const int begin = visible_in(job_.lowest_block()).begin;
      clear_values({begin / kPageRun * kPageRun, begin});
    }
    if constexpr (!kConfig.q_in_registers) q_.advance();
  }

  /// Within the block.
  [[nodiscard]] __forceinline__ Range visible_in(int block) const {
    const Range keys =
        job_.tile.own_sequence.template visible<kVariant>().from(job_.first_key(block));
    return {clamp(keys.begin, 0, kKeys), clamp(keys.end, 0, kKeys)};
  }

  /// A cache's first and last box of V may hold anything beside the visible keys, and a weight of 0
  /// would not cancel a NaN.
  __forceinline__ void clear_values(Range rows) const {
    if (rows.begin == rows.end) return;
    constexpr int kThreads = Plan::kConsumers * kWarpgroupThreads;
    constexpr int kRowChunks = Plan::kValueDim / kChunkElements;
    const auto v = shared_.v.acquire();
    for (int chunk = rows.begin * kRowChunks + 32 * warp_ + static_cast<int>(lane_afresh());
         chunk < rows.end * kRowChunks; chunk += kThreads) {
      ptx::store_shared(v.cursor(chunk / kRowChunks, chunk % kRowChunks * kChunkElements).at(0, 0),
                        Chunk{});
    }
    ptx::fence_shared_for_async();
    ptx::sync_named(1 + Plan::kConsumers, kThreads);
  }

  /// A mask replaces the scores of a hidden key, but a bias of -inf is added to them.
  __forceinline__ void scrub_k(const Job& job, int block) const {
    if constexpr (kVariant.bias != Bias::none) scrub(job, shared_.k, block);
  }
  __forceinline__ void scrub_v(int block) const {
    if constexpr (Plan::kRetries) scrub(job_, shared_.v, block);
  }
  template <class Tiles>
  __forceinline__ void scrub(const Job& job, const Tiles& tiles, int block) const {
    Plan::Retries::template scrub<kElement, kVariant>(job, problem_, tiles, job.first_key(block));
  }

  __forceinline__ void walk_back(Scores& scores, Range blocks) {
    for (int block = blocks.end; block > blocks.begin;) {
      if constexpr (kVariant.causal || kVariant.windowed || Plan::kStartsAtDiagonal) {
        if (!job_.clear_blocks.holds(block - 1)) {
          multiply(scores, --block);
          weigh_at_edge(scores, block);
          scrub_v(block);
          continue;
        }
      }
      const int last =
          kVariant.windowed ? max_of(blocks.begin, job_.clear_blocks.begin) : blocks.begin;
#pragma unroll 1
      do {
        multiply(scores, --block);
        weigh<false>(scores, kAllColumns, block);
        scrub_v(block);
      } while (block > last);
      is_seeded_ = true;
    }
  }

  /// Makes this block's scores, and adds the last block's weighted values to the output.
  __forceinline__ void multiply(Scores& scores, int block) {
    scrub_k(job_, block);
    const Modifiers of_block = modifiers(block);
    take_turn();
    if constexpr (kConfig.overlap) {
      start_qk(scores);
      start_pv();
      pass_turn();
      finish_qk<1>(scores, block);
      of_block.apply_to(scores);
      // This wait is long over. But ptxas fills its latency with the first exponentials, as many as
      // it has registers for, where it would otherwise leave them all until after P V.
      pin(scores);
      static_cast<void>(shared_.v.acquire());
      finish_pv<0>();
    } else {
      start_pv();
      start_qk(scores);
      pass_turn();
      finish_pv<1>();
      finish_qk<0>(scores, block);
      of_block.apply_to(scores);
    }
  }

  __forceinline__ void weigh_at_edge(Scores& scores, int block) {
    const Range seen = mask_edges<kVariant>(scores, job_.tile.sequence(problem_), first_query(),
                                            job_.first_key(block));
    if (!seen.meets(kAllColumns)) {
      weights_ = {};
      return;
    }
    if (!is_seeded_) softmax_.seed(scores, seen);
    is_seeded_ = true;
    weigh<true>(scores, seen, block);
  }

  template <bool kIsEarly>
  __forceinline__ void weigh(Scores& scores, Range live, int block) {
    softmax_.template weigh<kIsEarly>(scores, live, weights_, output_);
    if constexpr (kVariant.dropout) {
      DropoutMask<Scores>(problem_, job_.tile, first_query(), job_.first_key(block))
          .apply_to(weights_);
    }
  }

  __forceinline__ void acquire_q() {
    q_shared_ = q_.acquire();
    if constexpr (kConfig.q_in_registers) {
      q_registers_ = as_left<16>(q_shared_.from_row(warp_ % 4 * 16)).template slice<Plan::kDim>(0);
      pin(q_registers_);
      ptx::sync_warp();
      q_.let_go();
      q_.advance();
    }
  }

  __forceinline__ void start_qk(Scores& scores) {
    if constexpr (kConfig.q_in_registers) {
      Gemm::start_product(scores, q_registers_, shared_.k.acquire());
    } else {
      Gemm::start_product(scores, q_shared_, shared_.k.acquire());
    }
  }

  __forceinline__ void start_pv() { Gemm::start_adding(output_, weights_, shared_.v.acquire()); }

  template <int kLaterGemms>
  __forceinline__ void finish_qk(Scores& scores, int block) {
    Gemm::template finish<kLaterGemms>(scores);
    release(shared_.k);
    if constexpr (!kConfig.q_in_registers) q_.let_go(block == job_.last_block());
  }

  template <int kLaterGemms>
  __forceinline__ void finish_pv() {
    Gemm::template finish<kLaterGemms>(output_);
    release(shared_.v);
  }

  template <class Tiles>
  __forceinline__ void release(Tiles& tiles) const {
    if constexpr (Plan::kMayHaveTwin) {
      tiles.let_go_in_cluster(cluster_size_);
    } else {
      tiles.let_go();
    }
    tiles.advance();
  }

  __forceinline__ void write() {
    RowResult results[Output::kLaneRows];
    softmax_.template finish<kVariant.sinks>(output_, results, job_.tile.sink,
                                             dropout_gain<kVariant>(problem_));
    if constexpr (Plan::kRetries) shared_.retries.report(job_, output_, warp_);
    const Range rows = Range{0, job_.tile.sequence(problem_).queries}.from(first_query());
    write_results(output_, results, shared_.staging(warp_), problem_, job_.tile, first_query(),
                  rows, Below{problem_.dim_v});
  }

  __forceinline__ void take_turn() const {
    if constexpr (kConfig.pingpong) ptx::sync_named(1 + warp_ / 4, 2 * kWarpgroupThreads);
  }

  __forceinline__ void pass_turn() const {
    const int next = warp_ / 4 == Plan::kConsumers - 1 ? 0 : warp_ / 4 + 1;
    if constexpr (kConfig.pingpong) ptx::arrive_named(1 + next, 2 * kWarpgroupThreads);
  }

  [[nodiscard]] __forceinline__ Modifiers modifiers(int block) const {
    return {problem_, job_.tile, first_query(), job_.first_key(block)};
  }
  [[nodiscard]] __forceinline__ int first_query() const {
    return job_.tile.first_query + 16 * warp_;
  }

  const ForwardProblem& problem_;
  u32 cluster_size_;
  int warp_;
  typename Plan::Shared shared_;
  typename Plan::QPipeline q_;
  Job job_;
  SharedTile<typename Plan::QLayout> q_shared_;
  Operand<16, Plan::kDim> q_registers_;
  Operand<16, kKeys> weights_;
  OptimisticSoftmax<kElement, Scores, kVariant.saves> softmax_;
  bool is_seeded_;
  Output output_;
};

}  // namespace hopper

template <auto kConfig, Variant kVariant>
struct HopperForward {
  static_assert(hopper::broken_rule(kConfig) == nullptr, "the config breaks a rule");

  using Arguments = HopperForwardArguments;
  static constexpr int kThreads = hopper::threads(kConfig);
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    using Plan = hopper::ForwardPlan<kConfig, kVariant>;
    if (ptx::thread_index() == 0) typename Plan::Shared().initialise(Plan::cluster_size(arguments));
    if constexpr (Plan::kMayHaveTwin) {
      ptx::sync_cluster();
    } else {
      ptx::sync_block();
    }

    hopper::take_roles<Plan::kConsumers>(
        [&](int warp) {
          using Producer = hopper::ForwardProducer<kConfig, kVariant>;
          if (warp == 0) {
            Producer(arguments, 0).run();
          } else if constexpr (Plan::kLoaders > 1) {
            if (lane() == 0) Producer(arguments, warp).help();
          }
        },
        [&](int warp) { hopper::ForwardConsumer<kConfig, kVariant>(arguments, warp).run(); });
  }
};

}  // namespace tileattn::device
