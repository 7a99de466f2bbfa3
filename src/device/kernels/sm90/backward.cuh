// The backward pass for heads up to 128 wide: all five GEMMs in one persistent kernel.
//
// Roles     Warp 0 schedules work tiles and loads them. Each consumer warpgroup owns 64 of a tile's
//           keys, and holds their dK and dV. Its scores are transposed, so that P and dS are
//           operands in registers. The consumers take turns at dQ, and each has a dQ store warp
//           among warps 1 to 3.
// Shared    [ K ][ V ][ stages of Q and dO ][ two dSᵀ ][ dQ buffers ][ RowStats ][ small parts ]
// Barriers  Work tiles, K, V and a step's inputs pass through Rings. All consumers fill a dSᵀ. The
//           one that makes dQ from it does so a step later, and so never waits for the others.
// A step    S = Q Kᵀ, dP = dO Vᵀ;  P;  dV += Pᵀ dO;  dS;  dK += dSᵀ Q;  the last step's dQ = dS K
#pragma once

#include "device/attention/epilogue.cuh"
#include "device/kernels/sm90/dq_store.cuh"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device {
namespace hopper {

template <BackwardConfig kConfig, Variant kVariant>
class BackwardConsumer {
  using Traits = BackwardTraits<kConfig, kVariant>;
  using Step = typename Traits::Step;
  using Resolved = typename OneOf<kVariant.listed, typename Traits::Visit, Step>::Type;

 public:
  __forceinline__ BackwardConsumer(const BackwardProblem& problem, int warp)
      : problem_(problem),
        warp_(warp),
        turns_(warp / 4),
        dq_buffer_(shared_.dq_buffer(warp / 4)),
        earlier_d_scores_(shared_.d_scores) {}

  __forceinline__ void run() {
    while ((work_ = shared_.mailbox.receive()).exists()) {
      d_k_.clear();
      d_v_.clear();
      if (work_.has(work_.first_step())) walk();
      write();
    }
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kDim = Traits::kDim;
  /// A wide head's GEMMs are long enough to hide work between them. A narrow one's only get in its
  /// way.
  static constexpr bool kInterleaves = kDim > 64;
  static constexpr int kPrefetchedShifts = kInterleaves && !needs_room(kVariant) ? 16 : 0;
  /// Of V, in the registers that are left: shared memory is what limits the GEMMs for S and dP.
  static constexpr int kHeldColumns =
      kInterleaves && !needs_room(kVariant) ? (kDim == 128 ? 64 : kDim) : 0;

  using Gemm = WarpgroupGemm<kElement>;
  using Scores = typename Traits::Scores;
  using Gradient = Accumulator<16, kDim>;
  using KLayout = TileLayout<kElement, Traits::kKeys, kDim>;
  using DScores = SharedTile<typename Traits::DScoresLayout>;
  using Staging = SharedTile<StagingLayout<kElement, kDim>>;

  __forceinline__ void walk() {
    v_ = shared_.v.acquire();
    k_ = shared_.k.acquire();
    Traits::clear_hidden(v_, warp_ / 4 * kWarpgroupRows, warp_ / 4, work_.tile, problem_);
    Traits::clear_hidden(k_, warp_ / 4 * kWarpgroupRows, warp_ / 4, work_.tile, problem_);
    const auto v = left_operand<kHeldColumns>(own_rows(v_), warp_ % 4);
    const Range unmasked =
        sequence().template seeing_all<kVariant>({first_key(), first_key() + 16});
    Step step = work_.first_step();
    Resolved earlier{step};
    bool is_first = true;
#pragma unroll 1
    do {
      const Step next = work_.after(step, problem_);
      const Resolved resolved = Traits::resolve(work_, step, problem_, shared_);
      differentiate_step(v, resolved, !unmasked.covers(Traits::queries_of(step, sequence())),
                         !work_.has(next));
      if (!is_first) contribute_to_dq(earlier, false);
      is_first = false;
      earlier = resolved;
      step = next;
    } while (work_.has(step));
    contribute_to_dq(earlier, true);
    shared_.k.advance();
    shared_.v.advance();
  }

  template <class Values>
  __forceinline__ void differentiate_step(const Values& v, Resolved step, bool needs_mask,
                                          bool is_last) {
    const auto head = work_.tile.for_head(problem_.forward, step.head);
    const RecomputedSoftmax<kElement, kVariant, Scores> softmax(problem_, head, step.first_query,
                                                                first_key());
    const ListedMask<Scores, 4 * Traits::kConsumers> listed(problem_.forward, head,
                                                            Traits::code_of(step), warp_);
    auto& inputs = shared_.inputs;
    inputs.acquire();
    const PrefetchedStats<Scores, kPrefetchedShifts> stats(inputs.stats());

    Scores scores;
    Scores gradients;
    Gemm::start_product(scores.held, own_rows(k_), inputs.q());
    Gemm::start_product(gradients.held, v, inputs.d_out());
    Gemm::template finish<1>(scores.held);
    auto p = to_operand<kElement>(softmax.apply_to(scores, stats, needs_mask, listed).held);
    if constexpr (kInterleaves) Gemm::start_adding(d_v_, p, inputs.d_out());
    Gemm::template finish<kInterleaves ? 1 : 0>(gradients.held);
    shared_.v.release(is_last);

    differentiate<kVariant>(gradients, scores, stats, problem_.forward);
    auto d_scores = to_operand<kElement>(gradients.held);
    if constexpr (kInterleaves) Gemm::start_adding(d_k_, d_scores, inputs.q());
    store(DScores{shared_.d_scores.reserve()}.from_row(16 * warp_), d_scores);
    if constexpr (!kInterleaves) {  // a store would wait behind these, and outlast them
      Gemm::start_adding(d_v_, p, inputs.d_out());
      Gemm::start_adding(d_k_, d_scores, inputs.q());
    }
    ptx::fence_shared_for_async();
    shared_.d_scores.publish();
    Gemm::template finish<0>(d_k_);
    pin(d_v_);
    inputs.release_per_thread();
    inputs.advance();
  }

  /// For the oldest step whose dQ is not yet made.
  __forceinline__ void contribute_to_dq(Resolved step, bool is_last) {
    const int chunk = turns_.next_chunk();
    if (chunk < 0) {
      shared_.k.release(is_last);
      earlier_d_scores_.advance();
      return;
    }
    Gradient d_q;
    Gemm::start_product_across(d_q, DScores{earlier_d_scores_.acquire()}, chunk * kWarpgroupRows,
                               k_);
    if (!is_last) await_buffer();  // in the GEMM's shadow, unless that would hold up the next K
    Gemm::template finish<0>(d_q);
    earlier_d_scores_.release();
    earlier_d_scores_.advance();
    shared_.k.release(is_last);
    if (is_last) await_buffer();
    deliver(d_q, step, chunk);
  }

  __forceinline__ void await_buffer() const {
    ptx::wait_for_phase(dq_buffer_.vacated(), chunks_ % 2);
  }

  __forceinline__ void deliver(Gradient& d_q, Resolved step, int chunk) {
    const auto [earlier, is_last] = Traits::place_of(work_, step, problem_);
    const FloatTile<Gradient> own{dq_buffer_.address + warp_ % 4 * FloatTile<Gradient>::kBytes};
    if (!is_last) {
      own.store(d_q);
      ptx::fence_shared_for_async();
    } else {
      if (earlier > 0) {
        ptx::wait_for_phase(dq_buffer_.fetched(), fetches_++ % 2);
        own.add_to(d_q);
      }
      const auto& tile = work_.tile;
      const int first_query = step.first_query + chunk * kWarpgroupRows + warp_ % 4 * 16;
      write_gradient(d_q, problem_.scale, Staging{own.address}, problem_.d_q, tile.batch,
                     tile.head + step.head, tile.first_query_row() + first_query,
                     Range{0, sequence().queries}.from(first_query), Below{problem_.forward.dim});
    }
    ptx::arrive(dq_buffer_.filled());
    ++chunks_;
  }

  /// Through the warp's rows of the dSᵀ that the next step will fill.
  __forceinline__ void write() {
    const Staging staging{DScores{shared_.d_scores.reserve()}.from_row(16 * warp_).address};
    const auto& tile = work_.tile;
    const int first_row = tile.first_key_row() + first_key();
    const Range rows = Range{0, sequence().keys}.from(first_key());
    const bool is_fp32 = problem_.splits.are_fp32;
    write_key_gradient(is_fp32, d_v_, dropout_gain<kVariant>(problem_.forward), staging,
                       problem_.d_v, tile.batch, tile.split, first_row, rows,
                       Below{problem_.forward.dim_v});
    write_key_gradient(is_fp32, d_k_, problem_.scale, staging, problem_.d_k, tile.batch, tile.split,
                       first_row, rows, Below{problem_.forward.dim});
    ptx::sync_warp();
  }

  [[nodiscard]] __forceinline__ auto own_rows(SharedTile<KLayout> tile) const {
    return tile.from_row(warp_ / 4 * kWarpgroupRows);
  }

  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return work_.tile.sequence(problem_.forward);
  }
  [[nodiscard]] __forceinline__ int first_key() const { return work_.tile.first_key + 16 * warp_; }

  const BackwardProblem& problem_;
  int warp_;
  typename Traits::Shared shared_;
  typename Traits::ChunkTurns turns_;
  typename Traits::DqBuffer dq_buffer_;
  u32 chunks_ = 0;
  u32 fetches_ = 0;
  decltype(shared_.d_scores) earlier_d_scores_;
  typename Traits::WorkTile work_;
  SharedTile<KLayout> k_;
  SharedTile<KLayout> v_;
  Gradient d_k_;
  Gradient d_v_;
};

}  // namespace hopper

template <BackwardConfig kConfig, Variant kVariant>
struct HopperBackward
    : hopper::BackwardKernel<hopper::BackwardTraits<kConfig, kVariant>::kConsumers> {
  using Traits = hopper::BackwardTraits<kConfig, kVariant>;

  static __forceinline__ void run(const HopperBackwardArguments& arguments) {
    HopperBackward::template start<typename Traits::Shared, kVariant.listed ? 8 : 0>(
        [&](int warp) {
          if (warp == 0) {
            Traits::produce(arguments, typename Traits::Shared());
          } else if (warp <= Traits::kConsumers && lane() == 0) {
            hopper::DqStoreWarp<kConfig, kVariant>(arguments, warp - 1).run();
          }
        },
        [&](int warp) {
          hopper::BackwardConsumer<kConfig, kVariant>(arguments.problem, warp).run();
        });
  }
};

}  // namespace tileattn::device
