// dK and dV for heads too wide for one warpgroup to hold both.
//
// Roles     Warp 0 takes jobs and loads. Both consumer warpgroups work on the same 64 keys, with
//           transposed scores:
//             the first   S = Q Kᵀ;    P, which it passes on;  dV += Pᵀ dO
//             the second  dP = dO Vᵀ;  dS;                     dK += dSᵀ Q
// Shared    [ K ][ V ][ stages of Q and dO ][ P in fp32 ][ a panel for each warp ][ RowStats ]
//           [ small parts ]
// Barriers  Jobs, K, V, a step's inputs and P each pass through a Ring.
#pragma once

#include "device/attention/write_gradient.cuh"
#include "device/kernels/sm90/key_walk.cuh"
#include "device/tile/float_tile.cuh"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class HopperBackwardKeys : public hopper::BackwardKernel<2> {
 public:
  static __forceinline__ void run(const Arguments& arguments) {
    start<Shared>(
        [&](int warp) {
          if (warp == 0) Walk::feed(arguments, Shared());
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
  static_assert(kConfig.B_c == hopper::kWarpgroupRows);

  using Walk = hopper::KeyWalk<kConfig, kVariant, 1>;
  using Step = typename Walk::Step;
  using Scores = typename Walk::Scores;
  using Passed = FloatTile<Accumulator<16, kConfig.B_r>>;
  using Gemm = WarpgroupGemm<kElement>;

  struct Shared : Walk::template Shared<hopper::keys_shared_bytes(kConfig, kVariant)> {
    Relay<1, 4 * Passed::kBytes> weights{this->inputs.end(), this->inputs.barriers_end()};

    __forceinline__ void initialise() const {
      this->jobs.initialise(2 * hopper::kWarpgroupThreads);
      this->k.initialise(4);
      this->v.initialise(4);
      this->inputs.initialise(2 * hopper::kWarpgroupThreads);
      weights.initialise(hopper::kWarpgroupThreads, hopper::kWarpgroupThreads);
    }
  };

  __forceinline__ HopperBackwardKeys(const BackwardProblem& problem, int warp)
      : problem_(problem), warp_(warp) {}

  __forceinline__ void make_d_v() {
    auto& inputs = shared_.inputs;
    while ((job_ = shared_.jobs.receive()).exists()) {
      Accumulator<16, Walk::kValueDim> d_v;
      d_v.clear();
      const Range clear = sequence().template seeing_all<kVariant>({first_key(), first_key() + 16});
      walk(shared_.k, [&](const auto& k, Step step, auto let_go_of_k) {
        const auto head = job_.tile.member(problem_.forward, step.member);
        const Reweigher<kElement, kVariant, Scores> reweigher(problem_, head, step.first_query,
                                                              first_key());
        const EarlyStats<Scores, Scores::kLaneRows> stats(inputs.stats());
        Scores scores;
        Gemm::start_product(scores.held, k, inputs.q());
        const Passed passed = own_rows(shared_.weights.reserve());
        Gemm::template finish<0>(scores.held);
        let_go_of_k();
        const bool is_at_edge = !clear.covers(Walk::queries_of(step, sequence()));
        auto weights = to_operand<kElement>(reweigher.weigh(scores, stats, is_at_edge).held);
        Gemm::start_adding(d_v, weights, inputs.d_out());
        passed.store(scores.held);
        shared_.weights.publish_singly();
        Gemm::template finish<0>(d_v);
      });
      write(d_v, dropout_gain<kVariant>(problem_.forward), problem_.d_v, problem_.forward.dim_v);
    }
  }

  __forceinline__ void make_d_k() {
    auto& inputs = shared_.inputs;
    while ((job_ = shared_.jobs.receive()).exists()) {
      Accumulator<16, Walk::kDim> d_k;
      d_k.clear();
      walk(shared_.v, [&](const auto& v, Step step, auto let_go_of_v) {
        const auto stats = inputs.stats();
        Scores gradients;
        Gemm::start_product(gradients.held, v, inputs.d_out());
        Scores weighed;
        own_rows(shared_.weights.acquire()).load(weighed.held);
        shared_.weights.let_go_singly();
        shared_.weights.advance();
        Gemm::template finish<0>(gradients.held);
        let_go_of_v();
        differentiate<kVariant>(gradients, weighed, stats, problem_.forward);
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
    Step step = job_.first_step();
    if (!job_.has(step)) return;
    const auto rows = pipeline.acquire();
    Walk::clear_hidden(rows, 0, warp_ / 4, job_.tile, problem_);
#pragma unroll 1
    do {
      const Step next = job_.after(step, problem_);
      shared_.inputs.acquire();
      f(rows, step, [&] { pipeline.let_go(!job_.has(next)); });
      shared_.inputs.let_go_singly();
      shared_.inputs.advance();
      step = next;
    } while (job_.has(step));
    pipeline.advance();
  }

  template <class Gradient>
  __forceinline__ void write(Gradient& gradient, float factor, const Tensor<char>& to,
                             int columns) const {
    const SharedTile<TileLayout<16, 64, true>> staging{shared_.weights.end() +
                                                       warp_ * hopper::kStagingBytes};
    const auto& tile = job_.tile;
    write_gradient<kElement>(gradient, factor, staging, to, tile.batch, tile.split,
                             tile.first_key_row() + first_key(),
                             Range{0, sequence().keys}.from(first_key()), Below{columns});
  }

  [[nodiscard]] __forceinline__ Passed own_rows(u32 weights) const {
    return {weights + warp_ % 4 * Passed::kBytes};
  }
  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return job_.tile.sequence(problem_.forward);
  }
  [[nodiscard]] __forceinline__ int first_key() const {
    return job_.tile.first_key + warp_ % 4 * 16;
  }

  const BackwardProblem& problem_;
  int warp_;
  Shared shared_;
  typename Walk::Job job_;
};

}  // namespace tileattn::device
