// The whole backward pass for sequences whose keys fit one small block. It is bound by memory.
//
// Roles     A persistent thread block has one KV head of every so many sequences, and a warp for
//           each 16 keys. A step takes as many queries of one head of the group, and copies the
//           next step's tiles while it runs. Each warp first makes P, dS and dQ for 16 queries, and
//           then adds to the dK and dV of 16 keys.
// Shared    [ two stages of K, V ][ two stages of Q, dO ], and for each warp
//           [ P, dS of its keys ][ staging of its gradients ][ the SavedRow of each lane ]
// Barriers  Two a step: its tiles have arrived and the step before is over, and P and dS are
//           complete. With a bias or a mask, one more follows the clearing of hidden keys.
#pragma once

#include "device/attention/epilogue.cuh"
#include "device/attention/softmax_backward.cuh"
#include "device/attention/visible_keys.cuh"
#include "device/kernels/short/step_stats.cuh"
#include "device/shared/short_arguments.hpp"
#include "device/tile/gemm.cuh"

namespace tileattn::device {

template <ShortBackwardConfig kConfig, Variant kVariant>
class ShortBackward {
  static_assert(kVariant.batching == Batching::dense ||
                    (kVariant.batching == Batching::ranged && kVariant.windowed),
                "the block begins with the tensor's first key, so a range of keys needs a mask");

 public:
  using Arguments = ShortBackwardArguments;
  static constexpr int kThreads = 32 * kConfig.warps();
  static constexpr int kCtasPerSm = kConfig.blocks_in(kMostSharedBytesPerSm, kVariant);

  static __forceinline__ void run(const Arguments& arguments) { ShortBackward(arguments).walk(); }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kRows = ShortConfig::kStep;  // of a warp
  static constexpr bool kKeepsBias = kConfig.keeps_bias;

  using Layout = TileLayout<kElement, kKeys, kDim>;
  using FactorLayout = TileLayout<kElement, kKeys, 2 * kRows>;
  using Staging = StagingLayout<kElement, kDim>;
  static constexpr int kWarpBytes = FactorLayout::kBytes + Staging::kBytes + RowStage::kBytes;
  static_assert(kConfig.shared_bytes() == 8 * Layout::kBytes + kConfig.warps() * kWarpBytes);

  using Tile = QueryTile<kElement, kVariant>;
  using Scores = Accumulator<kRows, kKeys>;
  using Gradient = Accumulator<kRows, kDim>;
  using Stats = StepStats<kElement, kVariant, Scores>;
  using Softmax = RecomputedSoftmax<kElement, kVariant, Scores, Wrt::product, true>;

  /// K and V, or Q and dO.
  struct Pair {
    SharedTile<Layout> first;
    SharedTile<Layout> second{first.end()};
  };

  struct Step {
    Tile tile;
    u32 key_stage;
    u32 query_stage;
    bool has_new_keys;
  };

  explicit __forceinline__ ShortBackward(const Arguments& arguments)
      : arguments_(arguments),
        problem_(arguments.problem),
        forward_(problem_.forward),
        warp_(kConfig.warps() == 1 ? 0 : static_cast<int>(warp())),
        split_(arguments.kv_heads.divide(ptx::block_index()).quotient),
        kv_head_(arguments.kv_heads.divide(ptx::block_index()).remainder) {}

  __forceinline__ void walk() {
    Step step = start({split_, first_head(), 0}, 0, 0, true);
    if constexpr (kKeepsBias) {
      bias_.template load<true>(forward_.bias, {split_, kv_head_, own_row(), forward_.whole.queries,
                                                0, Range{0, forward_.whole.keys}});
      d_bias_.clear();
    }
    d_k_.clear();
    d_v_.clear();
#pragma unroll 1
    for (bool has_next = true; has_next;) {
      const TileIndex index = after(step.tile);
      const bool ends_sequence = kKeepsBias || index.batch != step.tile.batch;
      has_next = index.batch < forward_.ragged.batch_size;
      await_tiles(step);
      const SavedRow row =
          row_stage().read(forward_, arguments_.d_lse, step.tile.batch, step.tile.head,
                           step.tile.first_query + own_row() + Stats::own_row());
      Step next = step;
      if (has_next) {
        next =
            start(index, step.key_stage ^ u32{ends_sequence}, step.query_stage ^ 1, ends_sequence);
      }
      if (has_queries(step.tile, own_row())) make_d_q(step, row);
      ptx::sync_block();
      add_to_d_k_and_d_v(step);
      if (ends_sequence) {
        write_keys(d_k_, problem_.scale, problem_.d_k, step.tile, forward_.dim);
        write_keys(d_v_, dropout_gain<kVariant>(forward_), problem_.d_v, step.tile, forward_.dim_v);
      }
      step = next;
    }
    if constexpr (kKeepsBias) write_d_bias(d_bias_, split_, kv_head_, own_row());
  }

  [[nodiscard]] __forceinline__ TileIndex after(const Tile& tile) const {
    if constexpr (!kKeepsBias) {
      if (has_queries(tile, kKeys)) return {tile.batch, tile.head, tile.first_query / kKeys + 1};
      if (tile.head + 1 < first_head() + group()) return {tile.batch, tile.head + 1, 0};
    }
    return {tile.batch + arguments_.splits, first_head(), 0};
  }

  /// Starts all of a step's loads but those of a bias and a mask.
  [[nodiscard]] __forceinline__ Step start(TileIndex index, u32 key_stage, u32 query_stage,
                                           bool has_new_keys) const {
    const Tile tile(forward_, index, kKeys);
    const auto copy = [&](SharedTile<Layout> to, const Tensor<const char>& from, int head, int row,
                          const auto& rows, int dim) {
      TileCopy<Layout, kRows, 32, const char>(
          to.from_row(own_row()), from.at(tile.batch, head, row), from.row_stride, lane_afresh())
          .template load<true>(rows, columns(dim));
    };
    if (has_new_keys) {
      const VisibleKeys keys(forward_, tile, first_key(tile) + own_row());
      copy(keys_in(key_stage).first, problem_.k, kv_head_, own_row(), keys, forward_.dim);
      copy(keys_in(key_stage).second, problem_.v, kv_head_, own_row(), keys, forward_.dim_v);
    }
    const int first = tile.first_query + own_row();
    const Below queries{forward_.whole.queries - first};
    copy(queries_in(query_stage).first, problem_.q, tile.head, first, queries, forward_.dim);
    copy(queries_in(query_stage).second, problem_.d_out, tile.head, first, queries, forward_.dim_v);
    row_stage().copy(forward_, tile.batch, tile.head, first + Stats::own_row());
    return {tile, key_stage, query_stage, has_new_keys};
  }

  __forceinline__ void await_tiles(const Step& step) const {
    if (kVariant.hides_keys() && step.has_new_keys) {
      const MaskedKeys<kElement, kVariant, kKeys, kThreads> hidden(
          forward_, step.tile, first_key(step.tile), {0, forward_.whole.queries}, group());
      ptx::wait_for_copies<0>();
      ptx::sync_block();
      hidden.clear(keys_in(step.key_stage).first);
      hidden.clear(keys_in(step.key_stage).second);
    }
    ptx::wait_for_copies<0>();
    ptx::sync_block();
  }

  /// Also leaves P and dS for the warps that have their keys.
  __forceinline__ void make_d_q(const Step& step, const SavedRow& row) {
    const Tile& tile = step.tile;
    const int first_query = tile.first_query + own_row();
    const auto [k, v] = keys_in(step.key_stage);
    const auto [q, d_out] = queries_in(step.query_stage);
    const Softmax softmax(problem_, tile, first_query, first_key(tile),
                          kKeepsBias ? &bias_ : nullptr);
    Stats stats(forward_, tile, row);
    const Range unmasked =
        tile.sequence(forward_).template seen_by_all<kVariant>({first_query, first_query + kRows});

    Scores scores = dot(q, k);  // S = Q Kᵀ
    Scores signed_p;
    const auto p = to_operand<kElement>(softmax.apply_to(
        scores, stats, !unmasked.from(first_key(tile)).covers({0, kKeys}), &signed_p));
    Scores gradients = dot(d_out, v);  // dP = dO Vᵀ
    stats.find_deltas(signed_p, gradients, problem_, tile, first_query);
    if (const BroadcastGradient& to = arguments_.d_sinks; to.rows.data != nullptr) {
      const float term = stats.d_sink();
      if (lane() == 0) {
        store_number<kElement>(to.at(tile.batch, tile.head, first_query / kRows, 0), term,
                               to.is_fp32);
      }
    }
    if constexpr (kVariant.bias != Bias::none) {
      Scores d_bias = gradients;  // the bias comes after the softcap, and lacks its derivative
      differentiate<kVariant>(d_bias, signed_p, stats, forward_);
      if constexpr (kKeepsBias) {
        for_each_entry<Scores>([&](int i, int j) { d_bias_(i, j) += d_bias(i, j); });
      } else {
        write_d_bias(d_bias, tile.batch, tile.head, first_query);
      }
    }
    differentiate<kVariant>(gradients, scores, stats, forward_);
    const auto d_s = to_operand<kElement>(gradients);
#pragma unroll
    for (int other = 0; other < kConfig.warps(); ++other) {
      store(factors_of(other).from_row(own_row()),
            side_by_side(p.template slice<kRows>(other * kRows),
                         d_s.template slice<kRows>(other * kRows)));
    }

    Gradient d_q;
    d_q.clear();
    Gemm<kElement, kKeys, 16, false>::into(d_q, d_s, as_right(k));  // dQ = dS K
    write_gradient(d_q, problem_.scale, staging(), problem_.d_q, tile.batch, tile.head, first_query,
                   Below{forward_.whole.queries - first_query}, columns(forward_.dim));
  }

  __forceinline__ void add_to_d_k_and_d_v(const Step& step) {
    const auto [q, d_out] = queries_in(step.query_stage);
#pragma unroll
    for (int row = 0; row < kKeys; row += kRows) {
      if (row > 0 && !has_queries(step.tile, row)) break;
      const auto factors = as_left_transposed(factors_of(warp_)).template slice<kRows>(row);
      multiply_into<kElement>(d_v_, factors.template part_from<kRows, kRows>(0, 0),
                              as_right(d_out).template slice<kRows>(row));  // dV += Pᵀ dO
      multiply_into<kElement>(d_k_, factors.template part_from<kRows, kRows>(kRows, 0),
                              as_right(q).template slice<kRows>(row));  // dK += dSᵀ Q
    }
  }

  /// Writes the warp's rows of dK or dV, and clears the sums.
  __forceinline__ void write_keys(Gradient& sums, float factor, const Tensor<char>& to,
                                  const Tile& tile, int dim) const {
    if constexpr (kVariant.batching == Batching::ranged) {  // even a NaN in Q leaves 0 outside it
      const Range range = Range{0, tile.own_sequence.keys}.from(first_key(tile) + own_row());
      for_each_entry<Gradient>([&](int i, int j) {
        if (!range.holds(Gradient::row(i))) sums(i, j) = 0;
      });
    }
    write_gradient(sums, factor, staging(), to, tile.batch, kv_head_, own_row(),
                   Below{forward_.whole.keys - own_row()}, columns(dim));
    sums.clear();
  }

  __forceinline__ void write_d_bias(const Scores& sums, int batch, int head,
                                    int first_query) const {
    if (arguments_.d_bias.rows.data == nullptr) return;
    if (arguments_.d_bias.is_fp32) {
      write_d_bias<true>(sums, batch, head, first_query);
    } else {
      write_d_bias<false>(sums, batch, head, first_query);
    }
  }

  /// With a constant type, each store is predicated and needs no branch.
  template <bool kIsFp32>
  __forceinline__ void write_d_bias(const Scores& sums, int batch, int head,
                                    int first_query) const {
    const BroadcastGradient& to = arguments_.d_bias;
    const u32 own = lane_afresh();
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const int query = first_query + Scores::row(i, own);
      if (query >= forward_.whole.queries) continue;
      char* entry = to.at(batch, head, query, Scores::column(0, own));
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) {
        if (Scores::column(j, own) < forward_.whole.keys) {
          store_number<kElement>(entry, sums(i, j), kIsFp32);
        }
        entry =
            ptx::opaque(entry + (Scores::column(j + 1, 0) - Scores::column(j, 0)) * to.key_stride);
      }
    }
  }

  /// The dot products of the warp's rows of Q or dO with all rows of K or V.
  [[nodiscard]] __forceinline__ Scores dot(SharedTile<Layout> of_queries,
                                           SharedTile<Layout> of_keys) const {
    Scores products;
    products.clear();
    Gemm<kElement, kDim, 16, false>::into(products, as_left<kRows>(of_queries.from_row(own_row())),
                                          as_right_transposed(of_keys));
    return products;
  }

  static __forceinline__ Operand<kRows, 2 * kRows> side_by_side(
      const Operand<kRows, kRows>& left, const Operand<kRows, kRows>& right) {
    Operand<kRows, 2 * kRows> both{};
    both.fill([&](u32(&block)[4], int /*outer*/, int inner) {
#pragma unroll
      for (int r = 0; r < 4; ++r) block[r] = (inner == 0 ? left : right).blocks[0][0][r];
    });
    return both;
  }

  /// The first of the warp's queries in a step, and of its keys.
  [[nodiscard]] __forceinline__ int own_row() const { return warp_ * kRows; }
  [[nodiscard]] __forceinline__ int group() const {
    return kKeepsBias ? 1 : forward_.group.value();
  }
  [[nodiscard]] __forceinline__ int first_head() const { return kv_head_ * group(); }
  [[nodiscard]] __forceinline__ bool has_queries(const Tile& tile, int from_row) const {
    return from_row < forward_.whole.queries - tile.first_query;
  }
  /// The tensor's first key, as the sequence numbers it.
  static __forceinline__ int first_key(const Tile& tile) { return -tile.first_key_row(); }
  static __forceinline__ auto columns(int dim) { return columns_of<kVariant.narrow>(dim); }

  static __forceinline__ Pair keys_in(u32 stage) {
    return {{ptx::shared_memory() + stage * 2 * Layout::kBytes}};
  }
  static __forceinline__ Pair queries_in(u32 stage) { return keys_in(2 + stage); }
  static __forceinline__ SharedTile<FactorLayout> factors_of(int some_warp) {
    return {ptx::shared_memory() + 8 * Layout::kBytes + some_warp * kWarpBytes};
  }
  [[nodiscard]] __forceinline__ SharedTile<Staging> staging() const {
    return {factors_of(warp_).end()};
  }
  [[nodiscard]] __forceinline__ RowStage row_stage() const { return {staging().end()}; }

  const Arguments& arguments_;
  const BackwardProblem& problem_;
  const ForwardProblem& forward_;
  int warp_;
  int split_;  // of the batch, and its first sequence
  int kv_head_;
  Gradient d_k_;
  Gradient d_v_;
  BiasOperand<kElement, kVariant, Scores> bias_;  // this and the next only with kKeepsBias
  Scores d_bias_;
};

}  // namespace tileattn::device
