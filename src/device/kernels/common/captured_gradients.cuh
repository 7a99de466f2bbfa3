// The gradients of the arrays that a score function captures. Any score may add to any entry, so
// they are summed in doubles, with atomic additions.
//
// To be deterministic it runs twice. The first pass bounds the sums. The second rounds each term to
// a multiple of their last bit, so that all additions are exact and their order cannot show.
//
// Roles     A block has a tile of queries, and visits the keys that it sees. A lane adds up its
//           terms for as long as they go to one entry. The rest is as in score_gradients.cuh.
#pragma once

#include "device/kernels/common/score_gradients.cuh"
#include "device/shared/captured_arguments.hpp"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class CapturedGradients : ScoreGradients<kConfig.element, kVariant> {
  using Base = ScoreGradients<kConfig.element, kVariant>;
  using Base::kTile, Base::problem_, Base::warp_row_;
  using Tile = typename Base::Tile;
  using Scores = typename Base::Scores;

 public:
  using Arguments = CapturedGradientArguments;
  using Base::kThreads;
  static constexpr int kCtasPerSm = 2;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& forward = arguments.problem.forward;
    Tile tile(forward, arguments.order[ptx::block_index()], kTile);
    if (tile.is_empty() || !tile.is_in_batch(forward)) return;
    CapturedGradients kernel(arguments);
    tile.first_query -= kernel.spare_rows(tile) % kTile;
    const Range queries{max_of(tile.first_query, 0),
                        min_of(tile.first_query + kTile, tile.sequence(forward).queries)};
    const Range blocks =
        blocks_meeting<kTile>(tile.sequence(forward).template seen_by_any<kVariant>(queries));
#pragma unroll 1
    for (int key = blocks.begin * kTile; key < blocks.end * kTile; key += kTile) {
      if (may_keep_any(forward, tile, queries, {key, key + kTile})) kernel.add(tile, key);
    }
#pragma unroll
    for (Run& run : kernel.runs_) kernel.finish(run);
  }

 private:
  /// Of the terms of one load of the function.
  struct Run {
    int array = 0;
    u32 entry = 0;
    float sum = 0;
    float magnitude = 0;  ///< of all its sums so far
  };

  explicit __forceinline__ CapturedGradients(const Arguments& arguments)
      : Base(arguments.problem), arguments_(arguments) {}

  __forceinline__ void add(const Tile& tile, int first_key) {
    const ScoreFunction<kConfig.element, kVariant, Scores, true> function(
        problem_.forward, tile, tile.first_query + warp_row_, first_key);
    this->template recompute<Wrt::result>(tile, first_key, [&](Scores products, const Scores& d_s) {
      function.for_each_partial(products,
                                [&](int i, int j, int load, int array, u32 entry, float partial) {
                                  // The partial of a hidden score may be anything.
                                  if (!arguments_.sums.is_wanted(array) || d_s(i, j) == 0) return;
                                  Run& run = runs_[load];
                                  run.array = array;
                                  if (entry != run.entry) flush(run);
                                  run.entry = entry;
                                  run.sum = ptx::fma(d_s(i, j), partial, run.sum);
                                });
    });
  }

  __forceinline__ void flush(Run& run) const {
    if (run.sum == 0) return;
    if (arguments_.pass == CapturedPass::bounding) {
      if (ptx::abs(run.sum) < ptx::infinity()) run.magnitude += ptx::abs(run.sum);
    } else {
      double term = run.sum;
      if (arguments_.pass == CapturedPass::exact) {
        const char* const bound = arguments_.sums.bound_of(run.array);
        const double shift = as_float(ptx::load_unchanging<4>(bound, run.array)) * arguments_.room;
        term = (term + shift) - shift;
      }
      ptx::add_atomically(arguments_.sums.at(run.array, run.entry), term);
    }
    run.sum = 0;
  }

  __forceinline__ void finish(Run& run) const {
    flush(run);
    // As a power of two, which is the exponent's bits.
    if (run.magnitude > 0)
      ptx::raise_atomically(arguments_.sums.bound_of(run.array),
                            clamp(bits_of(run.magnitude) >> 23, 1U, 254U) << 23);
  }

  const Arguments& arguments_;
  Run runs_[max_of(ScoreModOf<kVariant>::kPartials, 1)];
};

}  // namespace tileattn::device
