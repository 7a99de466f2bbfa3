// The forward pass with key_indices, on mma.sync and cp.async.
//
// Roles     A thread block's rows are one query in up to 16 heads of a GQA group. The warps take
//           turns at the entries, a step's worth at a time, and each gathers the keys that its own
//           name. The first warp merges their results.
// Shared    [ Q, at the end O ][ each warp's K and V, at the end its result ][ its rows' states ]
// Barriers  One once Q has arrived, and one before the merge.
#pragma once

#include "device/attention/epilogue.cuh"
#include "device/attention/key_indices.cuh"
#include "device/attention/score_function.cuh"
#include "device/shared/sparse_arguments.hpp"
#include "device/tile/gemm.cuh"

namespace tileattn::device {

template <SparseConfig kConfig, Variant kVariant>
class SparseForward {
 public:
  using Arguments = SparseArguments;
  static constexpr int kThreads = 32 * SparseConfig::kWarps;
  static constexpr int kCtasPerSm = kConfig.d_head <= 128 ? 3 : 1;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& problem = arguments.problem;
    const auto [tile_index, column_tile] = arguments.column_tiles.divide(ptx::block_index());
    const auto [token, head_tile] = arguments.head_tiles.divide(tile_index);
    const auto [batch, row] = arguments.rows.divide(token);
    const auto [kv_head, in_group] = arguments.group_tiles.divide(head_tile);
    Tile tile = Tile::of_row(problem, batch, row);
    tile.head = kv_head * problem.group.value() + in_group * kHeads;
    const HeadScalars<kVariant> scalars(problem, tile.batch, tile.head);
    SparseForward kernel(arguments, tile, scalars,
                         min_of(problem.group.value() - in_group * kHeads, kHeads),
                         column_tile * kValueDim);
    kernel.attend();
    kernel.write();
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kHeads = SparseConfig::kHeads;
  static constexpr int kKeys = kConfig.keys();
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kValueDim = kConfig.value_columns();

  using Tile = QueryTile<kElement, kVariant>;
  using Scores = Accumulator<kHeads, kKeys>;
  using Output = Accumulator<kHeads, kValueDim>;
  using Partial = PartialOutput<Output, Output::kLaneRows>;
  using QLayout = TileLayout<kElement, kHeads, kDim>;
  using KLayout = TileLayout<kElement, kKeys, kDim>;
  using VLayout = TileLayout<kElement, kKeys, kValueDim>;
  template <class Layout>
  using KvCopy = TileCopy<Layout, kKeys, 32, const char, kVariant.kv_element(kElement)>;

  /// The rows of the tile are heads.
  struct HeadRows {
    [[nodiscard]] __forceinline__ bool holds(int row) const { return row < heads; }
    [[nodiscard]] __forceinline__ i64 offset(const Tensor<char>& tensor, int row) const {
      return row * tensor.head_stride;
    }

    int heads;
  };

  __forceinline__ SparseForward(const Arguments& arguments, const Tile& tile,
                                const HeadScalars<kVariant>& scalars, int heads, int first_column)
      : arguments_(arguments),
        problem_(arguments.problem),
        tile_(tile),
        scalars_(scalars),
        rows_{heads},
        first_column_(first_column),
        warp_(static_cast<int>(warp())),
        softmax_(scalars.get()) {
    output_.clear();
  }

  __forceinline__ void attend() {
    constexpr int kStride = SparseConfig::kWarps * kKeys;
    const auto index_at = [&](int first) {
      return KeyIndex<Tile>(problem_, tile_, tile_.first_query,
                            lane() < kKeys ? first + static_cast<int>(lane()) : -1);
    };
    KeyIndex<Tile> index = index_at(warp_ * kKeys);
    is_bad_ = has_bad_length(problem_, tile_);
    copy_q();
#pragma unroll 1
    for (int first = warp_ * kKeys; first < problem_.key_indices.count; first += kStride) {
      const int key = index.key(problem_, tile_, tile_.first_query);
      index = index_at(first + kStride);
      step(key);
    }
  }

  __forceinline__ void copy_q() const {
    using Copy = TileCopy<QLayout, kHeads, kThreads, const char, kVariant.q_element(kElement)>;
    const auto& q = arguments_.q;
    Copy(q_tile(), q.at(tile_.batch, tile_.head, tile_.first_query_row() + tile_.first_query),
         q.head_stride)
        .template load<true>(Below{rows_.heads}, Below{problem_.dim});
    ptx::wait_for_copies<0>();
    Copy::widen(q_tile());
    ptx::sync_block();
  }

  /// Each of the first lanes brings a key.
  __forceinline__ void step(int key) {
    const bool is_seen = key >= 0 && is_kept_by_any(key);
    const PlaceInCache place = find_keys(problem_.pages, tile_, key, is_seen ? 1 : 0);
    is_bad_ |= key == KeyIndex<Tile>::kBad || place.page == PlaceInCache::kMissing;
    if (!ptx::any_lane(place.page >= 0)) return;
    gather(k_tile(warp_), arguments_.k, place, 0, problem_.dim);
    gather(v_tile(), arguments_.v, place, first_column_, problem_.dim_v);

    Scores scores;
    scores.clear();
    await_copy<1>(k_tile(warp_));
    Gemm<kElement, kDim, 32, false>::into(scores, as_left<kHeads>(q_tile()),
                                          as_right_transposed(k_tile(warp_)));
    apply_score_function(scores, place.page >= 0 ? key : -1);
    const auto p = softmax_.template update<false>(scores, output_);
    await_copy<0>(v_tile());
    Gemm<kElement, kKeys, 16, false>::into(output_, p, as_right(v_tile()));
    ptx::sync_warp();
  }

  /// A key that is hidden may hold anything.
  [[nodiscard]] __forceinline__ bool is_kept_by_any(int key) const {
    bool is_kept = !kVariant.hides_keys();
#pragma unroll 1
    for (int row = 0; !is_kept && row < rows_.heads; ++row)
      is_kept = keeps_key<kElement>(problem_, tile_, tile_.head + row, tile_.first_query, key);
    return is_kept;
  }

  template <class Layout>
  __forceinline__ void gather(SharedTile<Layout> to, const Tensor<const char>& from,
                              PlaceInCache own, int first_column, int dim) const {
    const char* const corner = from.at(0, tile_.kv_head(problem_), 0) +
                               bytes_of(kVariant.kv_element(kElement), first_column);
    KvCopy<Layout>(to, corner, 0)
        .template gather<true>(
            [&](int pass, int rest) {
              return row_in(from, {static_cast<int>(ptx::broadcast(own.page, pass + rest)),
                                   static_cast<int>(ptx::broadcast(own.row, pass + rest))});
            },
            Below{dim - first_column});
  }

  template <int kLaterCopies, class Layout>
  static __forceinline__ void await_copy(SharedTile<Layout> tile) {
    ptx::wait_for_copies<kLaterCopies>();
    KvCopy<Layout>::widen(tile);
    ptx::sync_warp();
  }

  __forceinline__ void apply_score_function(Scores& scores, int own_key) const {
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      const auto key = static_cast<int>(ptx::broadcast(own_key, Scores::column(j)));
#pragma unroll
      for (int i = 0; i < Scores::kLaneRows; ++i) {
        scores(i, j) = key < 0 ? -ptx::infinity()
                               : single_score(problem_, scalars_.get(), tile_, head_of(i),
                                              tile_.first_query, key, scores(i, j));
      }
    }
  }

  __forceinline__ void write() {
    Partial all{output_};
    softmax_.finish_split(all);
    if (ptx::any_lane(is_bad_)) all.spoil();
    result_of(warp_).store(all.values);
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      if (lane() % 4 == 0)
        ptx::store_shared(state_of(warp_, i), all.states[i].max, all.states[i].sum);
    }
    ptx::sync_block();
    if (warp_ != 0) return;

#pragma unroll 1
    for (int other = 1; other < SparseConfig::kWarps; ++other) {
      Partial more;
      result_of(other).load(more.values);
#pragma unroll
      for (int i = 0; i < Output::kLaneRows; ++i)
        ptx::load_shared(state_of(other, i), more.states[i].max, more.states[i].sum);
      all.merge(more, softmax_.unit());
    }
    softmax_.resume(all.states);
    RowResult results[Output::kLaneRows];
    softmax_.template finish<true>(
        all.values, results,
        [&](int i) { return read_sink<kElement>(problem_, tile_.batch, head_of(i)); },
        scalars_.gain());
    write_results(all.values, results,
                  SharedTile<StagingLayout<kElement, kValueDim>>{q_tile().address}, problem_, tile_,
                  tile_.first_query, rows_, Below{problem_.dim_v - first_column_}, first_column_);
  }

  /// Of the lane's row i. A row that does not exist repeats the last that does.
  [[nodiscard]] __forceinline__ int head_of(int i) const {
    return tile_.head + min_of(Output::row(i), rows_.heads - 1);
  }

  static __forceinline__ SharedTile<QLayout> q_tile() { return {ptx::shared_memory()}; }
  static __forceinline__ SharedTile<KLayout> k_tile(int warp) {
    return {q_tile().end() + warp * kConfig.warp_bytes()};
  }
  [[nodiscard]] __forceinline__ SharedTile<VLayout> v_tile() const { return {k_tile(warp_).end()}; }
  static __forceinline__ FloatTile<Output> result_of(int warp) { return {k_tile(warp).address}; }
  static __forceinline__ u32 state_of(int warp, int i) {
    return k_tile(SparseConfig::kWarps).address +
           (warp * kHeads + Output::row(i)) * sizeof(SoftmaxState);
  }

  const Arguments& arguments_;
  const ForwardProblem& problem_;
  Tile tile_;
  const HeadScalars<kVariant>& scalars_;
  HeadRows rows_;
  int first_column_;
  int warp_;
  bool is_bad_ = false;  // in this lane
  OnlineSoftmax<kElement, Output::kLaneRows> softmax_;
  Output output_;
};

}  // namespace tileattn::device
