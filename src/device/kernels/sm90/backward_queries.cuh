// dQ for wide heads. Making S and dP a second time costs less than adding up dQ in global memory,
// since such heads leave room for only 64 keys a block.
//
// Roles     Warp 0 takes tiles from a counter, longest first, and loads. Each consumer warpgroup
//           owns 64 queries, and walks backwards through the keys.
// Shared    [ Q of each consumer, at the end dQ ][ dO of each ][ K stages ][ V stages ]
//           [ retry log ][ small parts ]
// Barriers  Work tiles, Q, dO, K and V each pass through a Ring.
// A step    dP = dO Vᵀ, S = Q Kᵀ;  dS;  dQ += dS K
#pragma once

#include "device/attention/epilogue.cuh"
#include "device/attention/long_sum.cuh"
#include "device/attention/softmax_backward.cuh"
#include "device/kernels/sm90/query_tiles.cuh"
#include "device/kernels/sm90/roles.cuh"
#include "device/tile/pipeline.cuh"
#include "device/tile/warpgroup_gemm.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class HopperBackwardQueries : public hopper::BackwardKernel<2> {
 public:
  static __forceinline__ void run(const Arguments& arguments) {
    start<Shared, kVariant.listed ? 8 : 0>(
        [&](int warp) {
          if (warp == 0) produce(arguments);
        },
        [&](int warp) {
          Shared shared;
          for (WorkTile work; (work = shared.mailbox.receive()).exists();) {
            compute(arguments.problem, shared, work, warp);
          }
        });
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kQueries = kConfig.B_r;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kValueDim = value_width(kDim, kVariant);
  static constexpr bool kRetries = kVariant.hides_keys();

  using Tile = QueryTile<kElement, kVariant>;
  using Scores = Accumulator<16, kKeys>;
  using Gradient = Accumulator<16, kDim>;
  using Gemm = WarpgroupGemm<kElement>;
  using QLayout = TileLayout<kElement, kQueries, kDim>;
  using DOutLayout = TileLayout<kElement, kQueries, kValueDim>;

  using Walk = hopper::QueryTiles<kConfig, kVariant>;
  using WorkTile = typename Walk::WorkTile;
  using Retries = typename Walk::Retries;

  /// Each thread has a copy, for its positions in the rings.
  struct Shared {
    Mailbox<WorkTile> mailbox =
        hopper::work_mailbox<WorkTile>(hopper::queries_shared_bytes(kConfig, kVariant));
    Pipeline<QLayout, 1> q{ptx::shared_memory(), mailbox.barriers_end()};
    Pipeline<DOutLayout, 1> d_out{q.end(), q.barriers_end()};
    Pipeline<TileLayout<kElement, kKeys, kDim>, kConfig.stages> k{d_out.end(),
                                                                  d_out.barriers_end()};
    Pipeline<TileLayout<kElement, kKeys, kValueDim>, kConfig.v_stages> v{k.end(), k.barriers_end()};
    Retries retries{v.end(), v.barriers_end()};

    __forceinline__ void initialise() const {
      mailbox.initialise(2 * hopper::kWarpgroupThreads);
      if constexpr (kRetries) retries.initialise();
      q.initialise(8);
      d_out.initialise(8);
      k.initialise(8);
      v.initialise(8);
    }
  };

  static __forceinline__ void produce(const Arguments& arguments) {
    Shared shared;
    Walk::produce(arguments, shared, [&](const WorkTile& work) { load(work, arguments, shared); });
  }

  static __forceinline__ void load(const WorkTile& work, const Arguments& arguments,
                                   Shared& shared) {
    const Tile& tile = work.tile;
    const Corner queries = work.corner();
    prefetch_tile<DOutLayout>(arguments.d_out, queries);
    prefetch_tile<QLayout>(arguments.q, queries);
#pragma unroll 1
    for (int first_key = work.keys.end - kKeys; first_key >= work.keys.begin; first_key -= kKeys) {
      const ForwardProblem& problem = arguments.problem.forward;
      const Corner keys = corner_of_keys(problem, tile, work.resolve(first_key, problem).first_key);
      shared.v.load(arguments.v, keys);
      shared.k.load(arguments.k, keys);
      if (first_key + kKeys < work.keys.end) continue;
      shared.d_out.load(arguments.d_out, queries, Fetch::once);
      shared.q.load(arguments.q, queries, Fetch::once);
    }
  }

  static __forceinline__ void compute(const BackwardProblem& problem, Shared& shared,
                                      const WorkTile& work, int warp) {
    const Tile& tile = work.tile;
    const Sequence& sequence = tile.sequence(problem.forward);
    const int first_query = tile.first_query + 16 * warp;
    const Range unmasked = sequence.seen_by_all<kVariant>({first_query, first_query + 16});
    const StatsInRegisters<Scores> stats(problem.stats, work.record, 16 * warp);
    Gradient d_q;
    d_q.clear();
    Gradient storage;
    LongSum<kVariant, kKeys, Gradient> long_sum(storage);

    const auto d_out = shared.d_out.acquire().from_row(warp / 4 * hopper::kWarpgroupRows);
    const auto q = shared.q.acquire();
    int step = work.keys.end;
#pragma unroll 1
    do {
      step -= kKeys;
      const auto [first_key, code] = work.resolve(step, problem.forward);
      const ListedMask<Scores, 8> listed(problem.forward, tile, code, warp);
      long_sum.next_block(d_q);
      if constexpr (kRetries) {
        Retries::template clear_hidden<kElement, kVariant>(work, problem.forward, shared.v,
                                                           first_key);
        Retries::template clear_hidden<kElement, kVariant>(work, problem.forward, shared.k,
                                                           first_key);
      }
      const RecomputedSoftmax<kElement, kVariant, Scores> softmax(problem, tile, first_query,
                                                                  first_key);
      Scores scores;
      Scores gradients;
      Gemm::start_product(gradients, d_out, shared.v.acquire());
      const auto k = shared.k.acquire();
      Gemm::start_product(scores, q.from_row(warp / 4 * hopper::kWarpgroupRows), k);
      Gemm::template finish<1>(gradients);
      shared.v.release();
      shared.v.advance();
      shared.d_out.release(step == work.keys.begin);
      Gemm::template finish<0>(scores);

      softmax.apply_to(scores, stats, !unmasked.covers({first_key, first_key + kKeys}), listed);
      differentiate<kVariant>(gradients, scores, stats, problem.forward);
      auto d_scores = to_operand<kElement>(gradients);
      Gemm::start_adding(d_q, d_scores, k);
      Gemm::template finish<0>(d_q);
      shared.k.release();
      shared.k.advance();
    } while (step > work.keys.begin);
    long_sum.complete(d_q);
    if constexpr (kRetries) shared.retries.report(work, d_q, warp);

    // Only this warp's part of a wgmma reads these rows of Q.
    const SharedTile<StagingLayout<kElement, kDim>> staging{q.from_row(16 * warp).address};
    write_gradient(d_q, problem.scale, staging, problem.d_q, tile.batch, tile.head,
                   tile.first_query_row() + first_query,
                   Range{0, sequence.queries}.from(first_query), Below{problem.forward.dim});
    ptx::fence_shared_for_async();  // or the next Q could land before these rows
    ptx::sync_warp();
    shared.q.release();
    shared.q.advance();
    shared.d_out.advance();
  }
};

}  // namespace tileattn::device
