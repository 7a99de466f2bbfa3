// dQ on mma.sync, ldmatrix and cp.async.
//
// Roles     A thread block keeps B_r queries of one head, and walks the keys that they see, B_c at
//           a time and backwards. A warp has warp_rows of the queries. All threads share the
//           copies.
// Shared    [ Q, dO ][ stages of K, V ][ pools of dS, if warps share their queries ]
// Barriers  Those of backward_warp.cuh. In a single stage K and V take turns:
//             V has arrived, K is free  ->  copy K       while dP = dO Vᵀ
//             K has arrived, V is free  ->  copy next V  while S = Q Kᵀ and dQ += dS K
#pragma once

#include "device/attention/long_sum.cuh"
#include "device/attention/query_tile.cuh"
#include "device/attention/softmax_backward.cuh"
#include "device/kernels/sm80/backward_warp.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class AmpereBackwardQueries
    : public ampere::BackwardWarp<kConfig, kVariant, ampere::Kept::queries> {
  using Base = ampere::BackwardWarp<kConfig, kVariant, ampere::Kept::queries>;
  static_assert(StatsTable::kSlotRows % kConfig.B_r == 0, "a tile lies within a slot");

 public:
  using Arguments = ampere::BackwardArguments;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& forward = arguments.problem.forward;
    const Tile tile(forward, arguments.order[ptx::block_index()], kConfig.B_r);
    if (tile.is_empty()) return;
    const Range queries{tile.first_query, tile.first_query + kConfig.B_r};
    Range blocks =
        blocks_meeting<kKeys>(tile.sequence(forward).template seen_by_any<kVariant>(queries));
    if constexpr (kVariant.listed) blocks = {0, list_of(forward, tile).size()};
    // The dQ of a query that sees nothing is zero already.
    if (blocks.end > blocks.begin) AmpereBackwardQueries(arguments.problem, tile).visit(blocks);
  }

 private:
  using Base::kDim;
  using Base::kElement;
  using Base::problem_;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr bool kTakeTurns = kConfig.stages == 1;

  using Tile = QueryTile<kElement, kVariant>;
  using Scores = typename Base::Products;
  using Gradient = typename Base::template Sums<kDim>;

  __forceinline__ AmpereBackwardQueries(const BackwardProblem& problem, const Tile& tile)
      : Base(problem, warp()), tile_(tile) {}

  static __forceinline__ BlockList list_of(const ForwardProblem& forward, const Tile& tile) {
    return BlockList::of_queries<kConfig.B_r>(forward, tile);
  }

  /// The `blocks` of a listed kernel are the places in its list.
  __forceinline__ void visit(Range blocks) const {
    const ForwardProblem& forward = problem_.forward;
    const int steps = blocks.end - blocks.begin;
    const auto first_key = [&](int step) {
      if constexpr (kVariant.listed) return list_of(forward, tile_)[step].block * kKeys;
      return (blocks.begin + step) * kKeys;
    };
    const ampere::Rows last_keys{tile_.batch, tile_.kv_head(forward),
                                 tile_.first_key_row() + first_key(steps - 1)};
    auto next_k = this->copier(this->pair_in(0).first, problem_.k, last_keys);
    auto next_v = this->copier(this->pair_in(0).second, problem_.v, last_keys);
    const auto copy_next = [&](auto to, auto& next, int step, int dim) {
      this->copy(to, next, VisibleKeys(forward, tile_, first_key(step)), dim);
      next.move(kVariant.listed ? first_key(max_of(step - 1, 0)) - first_key(step) : -kKeys);
    };
    const auto copy_v = [&](int step, int stage) {
      copy_next(this->pair_in(stage).second, next_v, step, forward.dim_v);
    };
    const auto copy_step = [&](int step, int stage) {
      copy_next(this->pair_in(stage).first, next_k, step, forward.dim);
      if constexpr (!kTakeTurns) copy_v(step, stage);
    };

    this->copy_kept(problem_.q, problem_.d_out, query_rows(), Below{query_rows().count});
    if constexpr (kTakeTurns) copy_v(steps - 1, 0);
    const int first_query = tile_.first_query + this->own_row();
    const StatsInRegisters<Scores> stats(problem_.stats, first_record(), first_query);
    this->template start_walk<true>(steps, copy_step);

    const Range own{first_query, first_query + kConfig.warp_rows};
    const Range seen =
        own.begin < sequence().queries ? sequence().template seen_by_any<kVariant>(own) : Range{};
    const Range unmasked = sequence().template seen_by_all<kVariant>(own);
    const auto q = this->own_rows_of(this->kept_pair().first);
    const auto d_out = this->own_rows_of(this->kept_pair().second);
    Gradient d_q;
    d_q.clear();
    Gradient storage;
    LongSum<kVariant, kKeys, Gradient> long_sum(storage);

    this->template walk<true>(steps, copy_step, [&](int step, int stage) {
      long_sum.next_block(d_q);
      const auto [k, v] = this->pair_in(stage);
      const MaskedKeys<kElement, kVariant, kKeys, Base::kThreads> hidden(
          forward, tile_, first_key(step), {tile_.first_query, tile_.first_query + kConfig.B_r});
      Scores gradients;
      if constexpr (kTakeTurns) {
        this->clear(hidden, v);
        gradients = this->dot(d_out, v);
        this->await_copies();
        if (step > 0) copy_v(step - 1, stage);
        this->clear(hidden, k);
      } else {
        this->clear(hidden, k, v);
      }
      const Range keys{first_key(step), first_key(step) + kKeys};
      if (Base::kWorksAlone && !seen.meets(keys)) return;
      const RecomputedSoftmax<kElement, kVariant, Scores> softmax(problem_, tile_, first_query,
                                                                  keys.begin + this->part_row());
      Scores scores = this->dot(q, k);  // S = Q Kᵀ
      bool needs_mask = !unmasked.covers(keys);
      if constexpr (kVariant.listed) needs_mask = !list_of(forward, tile_)[step].is_full();
      softmax.apply_to(scores, stats, needs_mask);
      if constexpr (!kTakeTurns) gradients = this->dot(d_out, v);  // dP = dO Vᵀ
      differentiate<kVariant>(gradients, scores, stats, forward);
      this->accumulate(d_q, gradients, k);  // dQ += dS K
    });
    long_sum.complete(d_q);
    this->write(d_q, problem_.scale, problem_.d_q, query_rows(), forward.dim);
  }

  [[nodiscard]] __forceinline__ ampere::Rows query_rows() const {
    return {tile_.batch, tile_.head, tile_.first_query_row() + tile_.first_query,
            sequence().queries - tile_.first_query};
  }
  [[nodiscard]] __forceinline__ u32 first_record() const {
    return problem_.stats.first_record(tile_, tile_.head);
  }
  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return tile_.sequence(problem_.forward);
  }

  Tile tile_;
};

}  // namespace tileattn::device
