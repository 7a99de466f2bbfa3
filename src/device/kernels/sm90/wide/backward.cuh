// The backward pass for heads of 512 columns. One gradient of 64 rows fills half an SM's registers,
// so dQ, dK and dV each have a kernel.
//
//        held in registers   kept in shared memory   first of a step   second   adds
//   dQ   Q                   dO                      K                 V        dS K
//   dK   K                   V                       Q                 dO       dSᵀ Q
//   dV   K                                           Q                 dO       Pᵀ dO
//
// Roles     Warp 0 schedules work tiles and loads them. Warpgroup 1 makes S from the held and the
//           first tile, and dP from the kept and the second. It passes dS or P on as the factor,
//           and has the first 64 columns of the gradient. Warpgroup 2 has the other 448.
// Shared    [ kept ][ first ][ second ][ the rest of the held tile ][ factor ][ RowStats or the
//           retry log ][ small parts ]. The held tile arrives in the place of the kept one.
// Barriers  Work tiles, each of those tiles, the factor and RowStats pass through a Ring.
#pragma once

#include "device/attention/epilogue.cuh"
#include "device/attention/long_sum.cuh"
#include "device/kernels/sm90/query_tiles.cuh"
#include "device/kernels/sm90/query_walk.cuh"
#include "device/kernels/sm90/wide/held_tile.cuh"

namespace tileattn::device {
namespace hopper::wide {

/// The tiles in shared memory, and the GEMMs on them. Each thread has a copy, for its positions in
/// the rings.
template <Element kElement, class WorkTile, bool kMakesDv>
struct GradientTiles {
  using Layout = TileLayout<kElement, kWarpgroupRows, kLargestValueDim>;
  using Panel = TileLayout<kElement, kWarpgroupRows, Layout::kPanelColumns>;
  using Staging = SharedTile<StagingLayout<kElement, kLargestValueDim>>;
  using Block = Accumulator<16, kWarpgroupRows>;
  using Gemm = WarpgroupGemm<kElement>;
  static constexpr int kHeldColumns = 320;

  Mailbox<WorkTile> mailbox = work_mailbox<WorkTile>(kSharedLimit);
  Pipeline<Layout, 1> kept{ptx::shared_memory(), mailbox.barriers_end()};
  Pipeline<Layout, 1> first{kept.end(), kept.barriers_end()};
  Pipeline<Layout, 1> second{first.end(), first.barriers_end()};
  Relay<1, Panel::kBytes> factor{second.end() + Layout::kBytes - Layout::offset(0, kHeldColumns),
                                 second.barriers_end()};

  __forceinline__ void initialise() const {
    mailbox.initialise(2 * kWarpgroupThreads);
    kept.initialise(4);
    first.initialise(kMakesDv ? 4 : 8);
    second.initialise(kMakesDv ? 8 : 4);
    factor.initialise(4, 4);
  }

  /// Once it has arrived. `warp` counts within its warpgroup, as below.
  __forceinline__ auto take_held(int warp) {
    const auto held = hold<kHeldColumns>(kept.acquire(), second.end(), warp);
    pass(kept);
    return held;
  }

  /// After the step's first tile has arrived, or is about to.
  template <class Held>
  __forceinline__ void make_scores(Block& scores, const Held& held) {
    Gemm::start_product(scores, held, first.acquire());
    Gemm::template finish<0>(scores);
    if constexpr (kMakesDv) pass(first);
  }

  __forceinline__ void make_d_p(Block& d_p, bool is_last) {
    Gemm::start_product(d_p, kept.acquire(), second.acquire());
    Gemm::template finish<0>(d_p);
    pass(second);
    if (is_last) pass(kept);
  }

  /// For the first warpgroup.
  __forceinline__ void share_and_add(Accumulator<16, kScorerColumns>& gradient, const Block& block,
                                     int warp) {
    const SharedTile<Panel> own{factor.reserve()};
    store(own.from_row(16 * warp), to_operand<kElement>(block));
    ptx::fence_shared_for_async();
    factor.publish();
    add<0>(gradient, own);
  }

  /// For the second.
  __forceinline__ void add(Accumulator<16, kOtherColumns>& gradient) {
    add<kScorerColumns>(gradient, {factor.acquire()});
    pass(factor);
  }

  /// Calls write(staging, first column). The second warpgroup borrows the factor's place for that.
  template <int kColumns, class Write>
  __forceinline__ void stage(int warp, Write write) {
    const u32 own_rows = 16 * warp * Panel::kRowBytes;
    if constexpr (kColumns == kScorerColumns) {
      static_cast<void>(factor.reserve());
      factor.publish();
      write(Staging{second.end() + own_rows}, 0);
      ptx::sync_warp();
    } else {
      write(Staging{factor.acquire() + own_rows}, kScorerColumns);
      ptx::sync_warp();
      pass(factor);
    }
  }

 private:
  template <int kFirstColumn, class Gradient>
  __forceinline__ void add(Gradient& gradient, SharedTile<Panel> left) {
    auto& right = kMakesDv ? second : first;
    const SharedTile<TileLayout<kElement, kWarpgroupRows, Gradient::kColumns>> columns{
        right.acquire().address + Layout::offset(0, kFirstColumn)};
    Gemm::start_adding(gradient, left, columns);
    Gemm::template finish<0>(gradient);
    pass(right);
  }

  static __forceinline__ void pass(auto& ring) {
    ring.release();
    ring.advance();
  }
};

/// Calls Roles::produce(), or Roles::consume<columns>() until that returns false.
template <class Roles>
struct BackwardKernel : hopper::BackwardKernel<2> {
  static __forceinline__ void run(const Arguments& arguments) {
    typename Roles::Shared shared;
    if (ptx::thread_index() == 0) shared.initialise();
    ptx::sync_block();
    take_wide_roles<24>(
        [&](int warp) __attribute__((always_inline)) {
          if (warp == 0) Roles::produce(arguments, shared);
        },
        [&](int warp) __attribute__((always_inline)) {
          while (Roles::template consume<kScorerColumns>(arguments.problem, shared, warp)) {
          }
        },
        [&](int warp) __attribute__((always_inline)) {
          while (Roles::template consume<kOtherColumns>(arguments.problem, shared, warp)) {
          }
        });
  }
};

/// dK, or dV.
template <BackwardConfig kConfig, Variant kVariant, bool kMakesDv>
struct KeyRoles {
  static constexpr Element kElement = kConfig.element;
  using Walk = QueryWalk<kConfig, kVariant, 1>;
  using WorkTile = typename Walk::WorkTile;
  using Step = typename Walk::Step;
  using Scores = typename Walk::Scores;
  using Tiles = GradientTiles<kElement, WorkTile, kMakesDv>;

  struct Shared : Tiles {
    BulkRing<2, sizeof(RowStats)> stats{this->factor.end(), this->factor.barriers_end()};

    __forceinline__ void initialise() const {
      Tiles::initialise();
      stats.initialise(kWarpgroupThreads);
    }
  };

  static __forceinline__ void produce(const HopperBackwardArguments& arguments, Shared& shared) {
    Walk::produce(arguments, shared.mailbox, [&](const WorkTile& work) {
      const BackwardProblem& problem = arguments.problem;
      const Corner keys = corner_of_keys(problem.forward, work.tile, work.tile.first_key);
      shared.kept.load(arguments.k, keys, Fetch::once);
      if constexpr (!kMakesDv) shared.kept.load(arguments.v, keys, Fetch::once);
#pragma unroll 1
      for (Step step = work.first_step(); work.has(step); step = work.after(step, problem)) {
        const auto own = Walk::resolve(work, step, problem, shared);
        const int head = work.tile.head + own.head;
        shared.stats.load(
            problem.stats.at(Walk::record_of(work.tile, head, own.first_query, problem)));
        if constexpr (kMakesDv) shared.first.load(arguments.q, work.corner_of(own));
        shared.second.load(arguments.d_out, work.corner_of(own));
        if constexpr (!kMakesDv) shared.first.load(arguments.q, work.corner_of(own));
      }
    });
  }

  template <int kColumns>
  static __forceinline__ bool consume(const BackwardProblem& problem, Shared& shared, int warp) {
    const WorkTile work = shared.mailbox.receive();
    if (!work.exists()) return false;
    const auto& tile = work.tile;
    const int first_key = tile.first_key + 16 * warp;
    Accumulator<16, kColumns> gradient;
    gradient.clear();
    if constexpr (kColumns == kScorerColumns) {
      if (work.has(work.first_step())) score(problem, shared, work, gradient, warp);
    } else {
#pragma unroll 1
      for (Step step = work.first_step(); work.has(step); step = work.after(step, problem))
        shared.add(gradient);
    }
    shared.template stage<kColumns>(warp, [&](auto staging, int first_column) {
      const int dim = kMakesDv ? problem.forward.dim_v : problem.forward.dim;
      write_key_gradient(problem.splits.are_fp32, gradient,
                         kMakesDv ? dropout_gain<kVariant>(problem.forward) : problem.scale,
                         staging, kMakesDv ? problem.d_v : problem.d_k, tile.batch, tile.split,
                         tile.first_key_row() + first_key,
                         Range{0, tile.sequence(problem.forward).keys}.from(first_key),
                         Below{dim - first_column}, first_column);
    });
    return true;
  }

 private:
  static __forceinline__ void score(const BackwardProblem& problem, Shared& shared,
                                    const WorkTile& work, Accumulator<16, kScorerColumns>& gradient,
                                    int warp) {
    const Sequence& sequence = work.tile.sequence(problem.forward);
    const int first_key = work.tile.first_key + 16 * warp;
    const Range unmasked = sequence.seeing_all<kVariant>({first_key, first_key + 16});
    Walk::clear_hidden(shared.kept.acquire(), 0, 0, work.tile, problem);
    const auto k = shared.take_held(warp);
    if constexpr (!kMakesDv) Walk::clear_hidden(shared.kept.acquire(), 0, 0, work.tile, problem);
#pragma unroll 1
    for (Step step = work.first_step(); work.has(step);) {
      const Step next = work.after(step, problem);
      const auto own = Walk::resolve(work, step, problem, shared);
      const auto head = work.tile.for_head(problem.forward, own.head);
      Scores scores;
      Scores gradients;
      if constexpr (!kMakesDv) shared.make_d_p(gradients.held, !work.has(next));
      shared.make_scores(scores.held, k);
      const StatsInShared<Scores> stats(shared.stats.acquire());
      const Scores p =
          RecomputedSoftmax<kElement, kVariant, Scores>(problem, head, own.first_query, first_key)
              .apply_to(scores, stats, !unmasked.covers(Walk::queries_of(own, sequence)),
                        ListedMask<Scores, 4>(problem.forward, head, Walk::code_of(own), warp));
      if constexpr (!kMakesDv) differentiate<kVariant>(gradients, scores, stats, problem.forward);
      shared.stats.release_per_thread();
      shared.stats.advance();
      shared.share_and_add(gradient, kMakesDv ? p.held : gradients.held, warp);
      step = next;
    }
  }
};

/// dQ.
template <BackwardConfig kConfig, Variant kVariant>
struct QueryRoles {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kKeys = kConfig.B_c;
  using Walk = QueryTiles<kConfig, kVariant>;
  using WorkTile = typename Walk::WorkTile;
  using Tiles = GradientTiles<kElement, WorkTile, false>;
  using Scores = typename Tiles::Block;

  struct Shared : Tiles {
    typename Walk::Retries retries{this->factor.end(), this->factor.barriers_end()};

    __forceinline__ void initialise() const {
      Tiles::initialise();
      if constexpr (Walk::kRetries) retries.initialise();
    }
  };

  static __forceinline__ void produce(const HopperBackwardArguments& arguments, Shared& shared) {
    Walk::produce(arguments, shared, [&](const WorkTile& work) {
      shared.kept.load(arguments.q, work.corner(), Fetch::once);
      shared.kept.load(arguments.d_out, work.corner(), Fetch::once);
#pragma unroll 1
      for (int step = work.keys.end - kKeys; step >= work.keys.begin; step -= kKeys) {
        const ForwardProblem& problem = arguments.problem.forward;
        const Corner keys =
            corner_of_keys(problem, work.tile, work.resolve(step, problem).first_key);
        shared.second.load(arguments.v, keys);
        shared.first.load(arguments.k, keys);
      }
    });
  }

  template <int kColumns>
  static __forceinline__ bool consume(const BackwardProblem& problem, Shared& shared, int warp) {
    using Gradient = Accumulator<16, kColumns>;
    const WorkTile work = shared.mailbox.receive();
    if (!work.exists()) return false;
    const auto& tile = work.tile;
    const Sequence& sequence = tile.sequence(problem.forward);
    const int first_query = tile.first_query + 16 * warp;
    Gradient d_q;
    d_q.clear();
    Gradient storage;
    LongSum<kVariant, kKeys, Gradient> long_sum(storage);
    if constexpr (kColumns == kScorerColumns) {
      const Range unmasked = sequence.seen_by_all<kVariant>({first_query, first_query + 16});
      const StatsInRegisters<Scores> stats(problem.stats, work.record, 16 * warp);
      const auto q = shared.take_held(warp);
#pragma unroll 1
      for (int step = work.keys.end - kKeys; step >= work.keys.begin; step -= kKeys) {
        const auto [key, code] = work.resolve(step, problem.forward);
        long_sum.next_block(d_q);
        Scores scores;
        Scores gradients;
        clear_hidden(work, problem, shared.second, key);
        shared.make_d_p(gradients, step == work.keys.begin);
        clear_hidden(work, problem, shared.first, key);
        shared.make_scores(scores, q);
        RecomputedSoftmax<kElement, kVariant, Scores>(problem, tile, first_query, key)
            .apply_to(scores, stats, !unmasked.covers({key, key + kKeys}),
                      ListedMask<Scores, 4>(problem.forward, tile, code, warp));
        differentiate<kVariant>(gradients, scores, stats, problem.forward);
        shared.share_and_add(d_q, gradients, warp);
      }
    } else {
#pragma unroll 1
      for (int key = work.keys.begin; key < work.keys.end; key += kKeys) {
        long_sum.next_block(d_q);
        shared.add(d_q);
      }
    }
    long_sum.complete(d_q);
    if constexpr (Walk::kRetries)
      shared.retries.report(work, d_q, (kColumns == kScorerColumns ? 0 : 4) + warp);
    shared.template stage<kColumns>(warp, [&](auto staging, int first_column) {
      write_gradient(d_q, problem.scale, staging, problem.d_q, tile.batch, tile.head,
                     tile.first_query_row() + first_query,
                     Range{0, sequence.queries}.from(first_query),
                     Below{problem.forward.dim - first_column}, first_column);
    });
    return true;
  }

 private:
  static __forceinline__ void clear_hidden(const WorkTile& work, const BackwardProblem& problem,
                                           const auto& tiles, int first_key) {
    if constexpr (Walk::kRetries) {
      if (work.is_retry == 0) return;
      Walk::Retries::template clear_rows<kElement, kVariant, kWarpgroupThreads>(
          work, problem.forward, tiles.acquire(), first_key, kConfig.B_r, 1);
    }
  }
};

}  // namespace hopper::wide

template <BackwardConfig kConfig, Variant kVariant, bool kMakesDv>
using HopperWideBackwardKeys =
    hopper::wide::BackwardKernel<hopper::wide::KeyRoles<kConfig, kVariant, kMakesDv>>;

template <BackwardConfig kConfig, Variant kVariant>
using HopperWideBackwardQueries =
    hopper::wide::BackwardKernel<hopper::wide::QueryRoles<kConfig, kVariant>>;

}  // namespace tileattn::device
