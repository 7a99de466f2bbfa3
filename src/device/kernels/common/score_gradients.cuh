// dS for 64 queries and 64 keys, made anew for the gradients of what joins the scores.
//
// Roles     A warp has 16 of the queries. The head dim goes by in slices, so one kernel serves all.
// Shared    [ Q ][ K ][ dO ][ V ]
// Barriers  Three a slice: the tiles are free, they have arrived, and hidden keys are cleared.
//           Other blocks fill the waits.
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/attention/softmax_backward.cuh"
#include "device/attention/visible_keys.cuh"
#include "device/tile/copy.cuh"
#include "device/tile/gemm.cuh"

namespace tileattn::device {

template <Element kElement, Variant kVariant>
class ScoreGradients {
  static_assert(kVariant.batching == Batching::dense || kVariant.windowed,
                "a tile may begin before the range of keys, which needs a mask");

 protected:
  static constexpr int kThreads = BiasGradientArguments::kThreads;
  static constexpr int kTile = BiasGradientArguments::kTile;
  static constexpr int kWarpQueries = 16;

  using Tile = QueryTile<kElement, kVariant>;
  using Scores = Accumulator<kWarpQueries, kTile>;

  explicit __forceinline__ ScoreGradients(const BackwardProblem& problem)
      : problem_(problem), warp_row_(static_cast<int>(warp()) * kWarpQueries) {}

  /// Calls f(the warp's products q·k, their dS), unless positions hide the whole block.
  template <Wrt kWrt, class F>
  __forceinline__ void recompute(const Tile& tile, int first_key, F f) const {
    const ForwardProblem& forward = problem_.forward;
    const Range seen = tile.sequence(forward).template seen_by_any<kVariant>(
        {tile.first_query, tile.first_query + kTile});
    if (!seen.from(first_key).meets({0, kTile})) return;

    start_copies(tile, first_key, 0);  // first, so that all loads are in flight together
    const int first_query = tile.first_query + warp_row_;
    const RecomputedSoftmax<kElement, kVariant, Scores, kWrt, true> softmax(problem_, tile,
                                                                            first_query, first_key);
    const Hidden hidden(forward, tile, first_key, {tile.first_query, tile.first_query + kTile});
    const StatsInRegisters<Scores> stats(problem_.stats,
                                         problem_.stats.first_record(tile, tile.head),
                                         first_query + spare_rows(tile));
    Scores scores;
    Scores gradients;
    scores.clear();
    gradients.clear();
    for (int column = 0; column < max_of(forward.dim, forward.dim_v); column += kTile) {
      if (column > 0) start_copies(tile, first_key, column);
      await_copies(hidden);
      multiply(scores, q, k);         // S = Q Kᵀ
      multiply(gradients, d_out, v);  // dP = dO Vᵀ
    }
    const Scores products = scores;
    softmax.apply_to(scores, stats, true);
    differentiate<kVariant>(gradients, scores, stats, forward);
    f(products, gradients);
  }

  /// Of the RowStats, before the tile's sequence.
  [[nodiscard]] __forceinline__ int spare_rows(const Tile& tile) const {
    return Tile::kPacked ? problem_.stats.spare_rows(tile.own_sequence.queries) : 0;
  }

  const BackwardProblem& problem_;
  int warp_row_;

 private:
  using Layout = TileLayout<kElement, kTile, kTile>;
  using Hidden = MaskedKeys<kElement, kVariant, kTile, kThreads>;

  enum Input { q, k, d_out, v };

  __forceinline__ void start_copies(const Tile& tile, int first_key, int column) const {
    const ForwardProblem& forward = problem_.forward;
    const auto copy = [&](Input to, const Tensor<const char>& from, int head, int row,
                          const auto& rows, int dim) {
      TileCopy<Layout, kTile, kThreads, const char>(
          tile_of(to), from.at(tile.batch, head, row) + bytes_of(kElement, column), from.row_stride)
          .template load<true>(rows, Below{dim - column});
    };
    const Sequence& sequence = Tile::kPacked ? tile.own_sequence : forward.whole;
    const Range queries = Range{0, sequence.queries}.from(tile.first_query);
    const VisibleKeys keys(forward, tile, first_key);
    const int kv_head = tile.kv_head(forward);
    const int query_row = tile.first_query_row() + tile.first_query;
    const int key_row = tile.first_key_row() + first_key;
    ptx::sync_block();
    copy(q, problem_.q, tile.head, query_row, queries, forward.dim);
    copy(k, problem_.k, kv_head, key_row, keys, forward.dim);
    copy(d_out, problem_.d_out, tile.head, query_row, queries, forward.dim_v);
    copy(v, problem_.v, kv_head, key_row, keys, forward.dim_v);
  }

  static __forceinline__ void await_copies(const Hidden& hidden) {
    ptx::wait_for_copies<0>();
    ptx::sync_block();
    hidden.clear(tile_of(k));
    hidden.clear(tile_of(v));
    ptx::sync_block();
  }

  __forceinline__ void multiply(Scores& products, Input of_queries, Input of_keys) const {
    Gemm<kElement, kTile, 16, false>::into(
        products, as_left<kWarpQueries>(tile_of(of_queries).from_row(warp_row_)),
        as_right_transposed(tile_of(of_keys)));
  }

  static __forceinline__ SharedTile<Layout> tile_of(Input input) {
    return {ptx::shared_memory() + input * Layout::kBytes};
  }
};

}  // namespace tileattn::device
