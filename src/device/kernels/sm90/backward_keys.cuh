// dK and dV for heads too wide for one warpgroup to hold both.
//
// Roles     Warp 0 schedules work tiles and loads them. Both consumer warpgroups work on the same
//           64 keys, with transposed scores:
//             the first   S = Q Kᵀ;    P, which it passes on;  dV += Pᵀ dO
//             the second  dP = dO Vᵀ;  dS;                     dK += dSᵀ Q
// Shared    [ K ][ V ][ stages of Q and dO ][ P in fp32 ][ a panel for each warp ][ RowStats ]
//           [ small parts ]
// Barriers  Work tiles, K, V, a step's inputs and P each pass through a Ring.
#pragma once

#include "device/attention/epilogue.cuh"
#include "device/kernels/sm90/query_walk.cuh"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class HopperBackwardKeys : public hopper::BackwardKernel<2> {
 public:
  static __forceinline__ void run(const Arguments& arguments) {
    start<Shared, kVariant.listed ? 8 : 0>(
        [&](int warp) {
          if (warp == 0) Walk::produce(arguments, Shared());
        },
        [&](int warp) {
          HopperBackwardKeys consumer(arguments.problem, warp);
          if (warp < 4) {
            consumer.make_d_v();
          } else {
            consumer.make_d_k();
          }
        });
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr bool kHoldsKeys = hopper::holds_keys(kConfig, kVariant);
  static_assert(kConfig.B_c == hopper::kWarpgroupRows);

  using Walk = hopper::QueryWalk<kConfig, kVariant, 1>;
  using Step = typename Walk::Step;
  using Scores = typename Walk::Scores;
  using Passed = FloatTile<Accumulator<16, kConfig.B_r>>;
  using Gemm = WarpgroupGemm<kElement>;

  struct Shared : Walk::template Shared<hopper::keys_shared_bytes(kConfig, kVariant)> {
    Relay<1, 4 * Passed::kBytes> p{this->inputs.end(), this->inputs.barriers_end()};

    __forceinline__ void initialise() const {
      this->mailbox.initialise(2 * hopper::kWarpgroupThreads);
      this->k.initialise(4);
      this->v.initialise(4);
      this->inputs.initialise(2 * hopper::kWarpgroupThreads);
      p.initialise(hopper::kWarpgroupThreads, hopper::kWarpgroupThreads);
    }
  };

  __forceinline__ HopperBackwardKeys(const BackwardProblem& problem, int warp)
      : problem_(problem), warp_(warp) {}

  __forceinline__ void make_d_v() {
    auto& inputs = shared_.inputs;
    while ((work_ = shared_.mailbox.receive()).exists()) {
      Accumulator<16, Walk::kValueDim> d_v;
      d_v.clear();
      const Range unmasked =
          sequence().template seeing_all<kVariant>({first_key(), first_key() + 16});
      walk(shared_.k, [&](const auto& k, auto step, auto release_k) {
        const auto head = work_.tile.for_head(problem_.forward, step.head);
        const RecomputedSoftmax<kElement, kVariant, Scores> softmax(problem_, head,
                                                                    step.first_query, first_key());
        const ListedMask<Scores, 4> listed(problem_.forward, head, Walk::code_of(step), warp_);
        const PrefetchedStats<Scores, Scores::kLaneRows> stats(inputs.stats());
        Scores scores;
        Gemm::start_product(scores.held, k, inputs.q());
        const Passed passed = own_rows(shared_.p.reserve());
        Gemm::template finish<0>(scores.held);
        release_k();
        const bool needs_mask = !unmasked.covers(Walk::queries_of(step, sequence()));
        auto p = to_operand<kElement>(softmax.apply_to(scores, stats, needs_mask, listed).held);
        Gemm::start_adding(d_v, p, inputs.d_out());
        passed.store(scores.held);
        shared_.p.publish_per_thread();
        Gemm::template finish<0>(d_v);
      });
      write(d_v, dropout_gain<kVariant>(problem_.forward), problem_.d_v, problem_.forward.dim_v);
    }
  }

  __forceinline__ void make_d_k() {
    auto& inputs = shared_.inputs;
    while ((work_ = shared_.mailbox.receive()).exists()) {
      Accumulator<16, Walk::kDim> d_k;
      d_k.clear();
      walk(shared_.v, [&](const auto& v, Step step, auto release_v) {
        const auto stats = inputs.stats();
        Scores gradients;
        Gemm::start_product(gradients.held, v, inputs.d_out());
        Scores saved_p;
        own_rows(shared_.p.acquire()).load(saved_p.held);
        shared_.p.release_per_thread();
        shared_.p.advance();
        Gemm::template finish<0>(gradients.held);
        release_v();
        differentiate<kVariant>(gradients, saved_p, stats, problem_.forward);
        auto d_scores = to_operand<kElement>(gradients.held);
        Gemm::start_adding(d_k, d_scores, inputs.q());
        Gemm::template finish<0>(d_k);
      });
      write(d_k, problem_.scale, problem_.d_k, problem_.forward.dim);
    }
  }

  /// Calls f(K or V, step, to call once that is read) for each step, while its inputs are there.
  template <class Layout, class F>
  __forceinline__ void walk(Pipeline<Layout, 1>& pipeline, F f) {
    Step step = work_.first_step();
    if (!work_.has(step)) return;
    const auto rows = pipeline.acquire();
    Walk::clear_hidden(rows, 0, warp_ / 4, work_.tile, problem_);
    const auto operand = left_operand<kHoldsKeys ? Layout::kColumns : 0>(rows, warp_ % 4);
    bool is_first = true;
#pragma unroll 1
    do {
      const Step next = work_.after(step, problem_);
      shared_.inputs.acquire();
      f(operand, Walk::resolve(work_, step, problem_, shared_),
        [&] { pipeline.release(kHoldsKeys ? is_first : !work_.has(next)); });
      is_first = false;
      shared_.inputs.release_per_thread();
      shared_.inputs.advance();
      step = next;
    } while (work_.has(step));
    pipeline.advance();
  }

  template <class Gradient>
  __forceinline__ void write(Gradient& gradient, float factor, const Tensor<char>& to,
                             int columns) const {
    const SharedTile<StagingLayout<kElement, Walk::kDim>> staging{shared_.p.end() +
                                                                  warp_ * hopper::kStagingBytes};
    const auto& tile = work_.tile;
    write_key_gradient(problem_.splits.are_fp32, gradient, factor, staging, to, tile.batch,
                       tile.split, tile.first_key_row() + first_key(),
                       Range{0, sequence().keys}.from(first_key()), Below{columns});
  }

  [[nodiscard]] __forceinline__ Passed own_rows(u32 stage) const {
    return {stage + warp_ % 4 * Passed::kBytes};
  }
  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return work_.tile.sequence(problem_.forward);
  }
  [[nodiscard]] __forceinline__ int first_key() const {
    return work_.tile.first_key + warp_ % 4 * 16;
  }

  const BackwardProblem& problem_;
  int warp_;
  Shared shared_;
  typename Walk::WorkTile work_;
};

}  // namespace tileattn::device
