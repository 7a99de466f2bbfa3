// The backward pass for heads up to 128 wide: all five GEMMs in one persistent kernel.
//
// Roles     Warp 0 takes jobs and loads. Each consumer warpgroup owns 64 of a job's keys, and holds
//           their dK and dV. Its scores are transposed, so that P and dS feed those from registers.
//           The consumers take turns at dQ, and each has a courier among warps 1 to 3.
// Shared    [ K ][ V ][ stages of Q and dO ][ two dSᵀ ][ pieces of dQ ][ RowStats ][ small parts ]
// Barriers  Jobs, K, V and a step's inputs pass through Rings. All consumers fill a dSᵀ; who makes
//           dQ from it does so a step later, and so never waits for the others.
// A step    S = Q Kᵀ, dP = dO Vᵀ;  P;  dV += Pᵀ dO;  dS;  dK += dSᵀ Q;  the last step's dQ = dS K
#pragma once

#include "device/attention/write_gradient.cuh"
#include "device/kernels/sm90/dq_store.cuh"
#include "device/tile/float_tile.cuh"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device {
namespace hopper {

template <BackwardConfig kConfig, Variant kVariant>
class BackwardConsumer {
  using Plan = BackwardPlan<kConfig, kVariant>;
  using Step = typename Plan::Step;

 public:
  __forceinline__ BackwardConsumer(const BackwardProblem& problem, int warp)
      : problem_(problem),
        warp_(warp),
        dealer_(warp / 4),
        desk_(shared_.desk(warp / 4)),
        earlier_d_scores_(shared_.d_scores) {}

  __forceinline__ void run() {
    while ((job_ = shared_.jobs.receive()).exists()) {
      d_k_.clear();
      d_v_.clear();
      if (job_.has(job_.first_step())) walk();
      write();
    }
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kDim = Plan::kDim;
  /// A wide head's GEMMs are long enough to hide work between them. A narrow one's only get in its
  /// way.
  static constexpr bool kInterleaves = kDim > 64;
  static constexpr int kEarlyShifts = kInterleaves && !needs_room(kVariant) ? 16 : 0;

  using Gemm = WarpgroupGemm<kElement>;
  using Scores = typename Plan::Scores;
  using Gradient = Accumulator<16, kDim>;
  using KLayout = TileLayout<Plan::kKeys, kDim, true>;
  using DScores = SharedTile<typename Plan::DScoresLayout>;
  using Staging = SharedTile<TileLayout<16, panel_columns(kDim), true>>;

  __forceinline__ void walk() {
    v_ = shared_.v.acquire();
    k_ = shared_.k.acquire();
    Plan::clear_hidden(v_, warp_ / 4 * hopper::kWarpgroupRows, warp_ / 4, job_.tile, problem_);
    Plan::clear_hidden(k_, warp_ / 4 * hopper::kWarpgroupRows, warp_ / 4, job_.tile, problem_);
    const Range clear = sequence().template seeing_all<kVariant>({first_key(), first_key() + 16});
    Step step = job_.first_step();
    Step earlier = step;
    bool is_first = true;
#pragma unroll 1
    do {
      const Step next = job_.after(step, problem_);
      differentiate_step(step, !clear.covers(Plan::queries_of(step, sequence())), !job_.has(next));
      if (!is_first) contribute_to_dq(earlier, false);
      is_first = false;
      earlier = step;
      step = next;
    } while (job_.has(step));
    contribute_to_dq(earlier, true);
    shared_.k.advance();
    shared_.v.advance();
  }

  __forceinline__ void differentiate_step(Step step, bool is_at_edge, bool is_last) {
    const auto head = job_.tile.member(problem_.forward, step.member);
    const Reweigher<kElement, kVariant, Scores> reweigher(problem_, head, step.first_query,
                                                          first_key());
    auto& inputs = shared_.inputs;
    inputs.acquire();
    const EarlyStats<Scores, kEarlyShifts> stats(inputs.stats());

    Scores scores;
    Scores gradients;
    Gemm::start_product(scores.held, own_rows(k_), inputs.q());
    Gemm::start_product(gradients.held, own_rows(v_), inputs.d_out());
    Gemm::template finish<1>(scores.held);
    auto weights = to_operand<kElement>(reweigher.weigh(scores, stats, is_at_edge).held);
    if constexpr (kInterleaves) Gemm::start_adding(d_v_, weights, inputs.d_out());
    Gemm::template finish<kInterleaves ? 1 : 0>(gradients.held);
    shared_.v.let_go(is_last);

    differentiate<kVariant>(gradients, scores, stats, problem_.forward);
    auto d_scores = to_operand<kElement>(gradients.held);
    if constexpr (!kInterleaves) Gemm::start_adding(d_v_, weights, inputs.d_out());
    Gemm::start_adding(d_k_, d_scores, inputs.q());
    store(DScores{shared_.d_scores.reserve()}.from_row(16 * warp_), d_scores);
    ptx::fence_shared_for_async();
    shared_.d_scores.publish();
    Gemm::template finish<0>(d_k_);
    pin(d_v_);
    inputs.let_go_singly();
    inputs.advance();
  }

  /// For the oldest step whose dQ is not yet made.
  __forceinline__ void contribute_to_dq(Step step, bool is_last) {
    const int piece = dealer_.deal();
    if (piece < 0) {
      shared_.k.let_go(is_last);
      earlier_d_scores_.advance();
      return;
    }
    Gradient d_q;
    Gemm::start_product_across(d_q, DScores{earlier_d_scores_.acquire()}, piece * kWarpgroupRows,
                               k_);
    if (!is_last) await_buffer();  // in the GEMM's shadow, unless that would hold up the next K
    Gemm::template finish<0>(d_q);
    earlier_d_scores_.let_go();
    earlier_d_scores_.advance();
    shared_.k.let_go(is_last);
    if (is_last) await_buffer();
    deliver(d_q, step, piece);
  }

  __forceinline__ void await_buffer() const { ptx::wait_for_phase(desk_.vacated(), pieces_ % 2); }

  __forceinline__ void deliver(Gradient& d_q, Step step, int piece) {
    const auto [earlier, is_last] = Plan::place_of(job_, step, problem_);
    const FloatTile<Gradient> own{desk_.buffer + warp_ % 4 * FloatTile<Gradient>::kBytes};
    if (!is_last) {
      own.store(d_q);
      ptx::fence_shared_for_async();
    } else {
      if (earlier > 0) {
        ptx::wait_for_phase(desk_.fetched(), fetches_++ % 2);
        own.add_to(d_q);
      }
      const auto& tile = job_.tile;
      const int first_query = step.first_query + piece * kWarpgroupRows + warp_ % 4 * 16;
      write_gradient<kElement>(d_q, problem_.scale, Staging{own.address}, problem_.d_q, tile.batch,
                               tile.head + step.member, tile.first_query_row() + first_query,
                               Range{0, sequence().queries}.from(first_query),
                               Below{problem_.forward.dim});
    }
    ptx::arrive(desk_.filled());
    ++pieces_;
  }

  /// Through the warp's rows of the dSᵀ that the next step will fill.
  __forceinline__ void write() {
    const Staging staging{DScores{shared_.d_scores.reserve()}.from_row(16 * warp_).address};
    const auto& tile = job_.tile;
    const int first_row = tile.first_key_row() + first_key();
    const Range rows = Range{0, sequence().keys}.from(first_key());
    write_gradient<kElement>(d_v_, dropout_gain<kVariant>(problem_.forward), staging, problem_.d_v,
                             tile.batch, tile.split, first_row, rows,
                             Below{problem_.forward.dim_v});
    write_gradient<kElement>(d_k_, problem_.scale, staging, problem_.d_k, tile.batch, tile.split,
                             first_row, rows, Below{problem_.forward.dim});
    ptx::sync_warp();
  }

  [[nodiscard]] __forceinline__ auto own_rows(SharedTile<KLayout> tile) const {
    return tile.from_row(warp_ / 4 * kWarpgroupRows);
  }

  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return job_.tile.sequence(problem_.forward);
  }
  [[nodiscard]] __forceinline__ int first_key() const { return job_.tile.first_key + 16 * warp_; }

  const BackwardProblem& problem_;
  int warp_;
  typename Plan::Shared shared_;
  typename Plan::PieceDealer dealer_;
  typename Plan::Desk desk_;
  u32 pieces_ = 0;
  u32 fetches_ = 0;
  decltype(shared_.d_scores) earlier_d_scores_;
  typename Plan::Job job_;
  SharedTile<KLayout> k_;
  SharedTile<KLayout> v_;
  Gradient d_k_;
  Gradient d_v_;
};

}  // namespace hopper

template <BackwardConfig kConfig, Variant kVariant>
struct HopperBackward
    : hopper::BackwardKernel<hopper::BackwardPlan<kConfig, kVariant>::kConsumers> {
  using Plan = hopper::BackwardPlan<kConfig, kVariant>;

  static __forceinline__ void run(const HopperBackwardArguments& arguments) {
    HopperBackward::template start<typename Plan::Shared>(
        [&](int warp) {
          if (warp == 0) {
            Plan::feed(arguments, typename Plan::Shared());
          } else if (warp <= Plan::kConsumers && lane() == 0) {
            hopper::Courier<kConfig, kVariant>(arguments, warp - 1).run();
          }
        },
        [&](int warp) {
          hopper::BackwardConsumer<kConfig, kVariant>(arguments.problem, warp).run();
        });
  }
};

}  // namespace tileattn::device
