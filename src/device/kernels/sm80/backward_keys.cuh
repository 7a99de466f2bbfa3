// dK and dV on mma.sync, ldmatrix and cp.async.
//
// Roles     A thread block keeps B_c keys of one KV head, and walks the queries that see them, B_r
//           at a time and backwards, in each head of its split in turn. A warp has warp_rows of the
//           keys, and holds its scores transposed, as the left operands that they become.
//           Either each warp makes both gradients, or the first half of the warps make P and dV,
//           and the second half the copies, dS and dK.
// Shared    [ K, V ][ stages of Q, dO ][ handover of P ][ pools of P, dS ][ stages of RowStats ]
// Barriers  Those of backward_warp.cuh. With two roles there is one more, at which the second waits
//           for the P of the first.
#pragma once

#include "device/attention/key_tile.cuh"
#include "device/attention/softmax_backward.cuh"
#include "device/kernels/sm80/backward_warp.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class AmpereBackwardKeys : public ampere::BackwardWarp<kConfig, kVariant, ampere::Kept::keys> {
  using Base = ampere::BackwardWarp<kConfig, kVariant, ampere::Kept::keys>;

 public:
  using Arguments = ampere::BackwardArguments;
  using Base::kLayout;

  static __forceinline__ void run(const Arguments& arguments) {
    const Tile tile(arguments.problem, arguments.order.first_blocks_first(ptx::block_index()),
                    kConfig.B_c, used_sequences<kVariant>(arguments.problem.forward));
    if (tile.is_empty()) return;

    const u32 own_warp = warp();
    const AmpereBackwardKeys kernel(arguments.problem, tile, own_warp);
    if constexpr (kLayout.roles == 1) {
      kernel.make<true, true>();
    } else if (own_warp < Base::kRoleWarps) {
      kernel.make<true, false>();
    } else {
      kernel.make<false, true>();
    }
  }

 private:
  using Base::kElement;
  using Base::problem_;
  static constexpr int kQueries = kConfig.B_r;

  using Tile = KeyTile<kElement, kVariant>;
  using Scores = Transposed<typename Base::Products>;

  /// With the heads innermost, blocks that start together read the same rows together.
  struct Step {
    /// True if it came round to the first head, and so to the queries before.
    __forceinline__ bool advance(int heads) {
      if (++head < heads) return false;
      head = 0;
      first_query -= kQueries;
      return true;
    }

    int first_query;
    int head = 0;  ///< counted from the split's first
  };

  /// VisibleKeys, asked of each key. That type's end takes a minimum, which would move the main
  /// loop's counters out of the uniform registers and make the kernel spill.
  struct SeenRows {
    [[nodiscard]] __forceinline__ bool holds(int row) const {
      const Range queries = sequence.seeing<kVariant>(first_key + row);
      return first_key + row < sequence.keys && queries.begin < sequence.queries && queries.end > 0;
    }
    [[nodiscard]] __forceinline__ bool covers(int rows) const {
      return holds(0) && holds(rows - 1);
    }

    const Sequence& sequence;
    int first_key;
  };

  __forceinline__ AmpereBackwardKeys(const BackwardProblem& problem, const Tile& tile, u32 own_warp)
      : Base(problem, own_warp),
        tile_(tile),
        keys_{tile.first_key + this->own_row(),
              tile.first_key + this->own_row() + kConfig.warp_rows},
        blocks_(problem.splits.blocks_of<kQueries>(
            tile.split, blocks_meeting<kQueries>(sequence().template seeing_any<kVariant>(
                            {tile.first_key, tile.first_key + kConfig.B_c})))) {
    if constexpr (kVariant.listed) blocks_ = {0, list().size()};
  }

  [[nodiscard]] __forceinline__ BlockList list() const {
    return BlockList::of_keys<kConfig.B_c>(problem_.forward, tile_);
  }

  /// A listed kernel walks its list as if that were all the queries. This gives the true ones.
  [[nodiscard]] __forceinline__ Step resolved(Step step) const {
    if constexpr (kVariant.listed)
      step.first_query = list()[step.first_query / kQueries].block * kQueries;
    return step;
  }

  template <bool kMakesDv, bool kMakesDk>
  __forceinline__ void make() const {
    const ForwardProblem& forward = problem_.forward;
    const int heads = problem_.splits.query_heads;
    const int steps = (blocks_.end - blocks_.begin) * heads;
    Step step{(blocks_.end - 1) * kQueries};
    Step copied = step;
    const ampere::Rows last_queries{tile_.batch, tile_.head,
                                    tile_.first_query_row() + step.first_query};
    auto next_q = this->copier(this->pair_in(0).first, problem_.q, last_queries);
    auto next_d_out = this->copier(this->pair_in(0).second, problem_.d_out, last_queries);
    const auto copy_step = [&](int /*index*/, int stage) {
      const Step own = resolved(copied);
      if constexpr (kVariant.listed) {
        const ampere::Rows rows{tile_.batch, tile_.head + own.head,
                                tile_.first_query_row() + own.first_query};
        next_q = this->copier(this->pair_in(0).first, problem_.q, rows);
        next_d_out = this->copier(this->pair_in(0).second, problem_.d_out, rows);
      }
      const Below queries{sequence().queries - own.first_query};
      this->copy(this->pair_in(stage).first, next_q, queries, forward.dim);
      this->copy(this->pair_in(stage).second, next_d_out, queries, forward.dim_v);
      copy_stats(own, stage);
      const bool came_round = copied.advance(heads);
      next_q.move_bytes(stride_of_step(problem_.q, came_round));
      next_d_out.move_bytes(stride_of_step(problem_.d_out, came_round));
    };

    ampere::Rows rows{tile_.batch, tile_.kv_head(forward), tile_.first_key_row() + tile_.first_key,
                      sequence().keys - tile_.first_key};
    if constexpr (kMakesDk) {
      this->copy_kept(problem_.k, problem_.v, rows, SeenRows{sequence(), tile_.first_key});
    }
    if constexpr (kVariant.hides_keys()) {
      const MaskedKeys<kElement, kVariant, kConfig.B_c, Base::kThreads> hidden(
          forward, tile_, tile_.first_key, {0, sequence().queries}, heads);
      this->await_copies();
      this->clear(hidden, this->kept_pair().first, this->kept_pair().second);
    }
    this->template start_walk<kMakesDk>(steps, copy_step);

    const Range seeing =
        keys_.begin < sequence().keys ? sequence().template seeing_any<kVariant>(keys_) : Range{};
    const Range unmasked = sequence().template seeing_all<kVariant>(keys_);
    const auto k = own_rows_if<kMakesDv>(this->kept_pair().first);
    const auto v = own_rows_if<kMakesDk>(this->kept_pair().second);
    typename Base::template Sums<Base::kDim> d_k;
    typename Base::template Sums<Base::kValueDim> d_v;
    d_k.clear();
    d_v.clear();

    this->template walk<kMakesDk>(steps, copy_step, [&](int /*index*/, int stage) {
      if constexpr (kConfig.stages == 1) this->await_copies();
      const Range queries{resolved(step).first_query, resolved(step).first_query + kQueries};
      bool needs_mask = !unmasked.covers(queries);
      if constexpr (kVariant.listed) needs_mask = !list()[step.first_query / kQueries].is_full();
      const int head_index = step.head;
      step.advance(heads);
      if (Base::kWorksAlone && !seeing.meets(queries)) return;
      const auto [q, d_out] = this->pair_in(stage);
      const int first_query = queries.begin + this->part_row();
      const StatsInShared<Scores> stats = stats_in(stage, first_query);
      Scores scores;
      if constexpr (kMakesDv) {
        const Tile head = tile_.for_head(forward, head_index);
        const RecomputedSoftmax<kElement, kVariant, Scores> softmax(problem_, head, first_query,
                                                                    keys_.begin);
        scores.held = this->dot(k, q);  // Sᵀ = K Qᵀ
        const Scores p = softmax.apply_to(scores, stats, needs_mask);
        if constexpr (!kMakesDk) hand_over(scores);
        this->accumulate(d_v, p.held, d_out);  // dV += Pᵀ dO
      }
      if constexpr (kMakesDk) {
        Scores gradients{this->dot(v, d_out)};  // dPᵀ = V dOᵀ
        if constexpr (!kMakesDv) scores = take_over();
        differentiate<kVariant>(gradients, scores, stats, forward);
        this->accumulate(d_k, gradients.held, q);  // dK += dSᵀ Q
      }
    });

    rows.head = tile_.split;
    const float gain = dropout_gain<kVariant>(forward);
    const bool is_fp32 = problem_.splits.are_fp32;
    if constexpr (kMakesDv) this->write(d_v, gain, problem_.d_v, rows, forward.dim_v, is_fp32);
    if constexpr (kMakesDk)
      this->write(d_k, problem_.scale, problem_.d_k, rows, forward.dim, is_fp32);
  }

  [[nodiscard]] __forceinline__ i64 stride_of_step(const Tensor<const char>& tensor,
                                                   bool came_round) const {
    const int other_heads = problem_.splits.query_heads - 1;
    return came_round ? -(other_heads * tensor.head_stride + kQueries * tensor.row_stride)
                      : tensor.head_stride;
  }

  __forceinline__ void copy_stats(Step step, int stage) const {
    constexpr u32 kCopiers = 32 * Base::kRoleWarps;
    constexpr u32 kChunks = kLayout.records * sizeof(RowStats) / kChunkBytes;
    static_assert(kChunks <= kCopiers);
    const u32 first = step.first_query;
    const u32 record = problem_.stats.first_record(tile_, tile_.head + step.head);
    if (const u32 chunk = ptx::thread_index() % kCopiers; chunk < kChunks) {
      ptx::copy_async(records_in(stage) + chunk * kChunkBytes,
                      problem_.stats.at(record + first / RowStats::kRows) + chunk * kChunkBytes);
    }
    ptx::commit_copies();
  }

  static __forceinline__ u32 records_in(int stage) {
    return ptx::shared_memory() + kLayout.stats_at + stage * kLayout.records * sizeof(RowStats);
  }
  static __forceinline__ StatsInShared<Scores> stats_in(int stage, u32 query) {
    const u32 record = query / RowStats::kRows % kLayout.records;
    return StatsInShared<Scores>(records_in(stage) + record * sizeof(RowStats),
                                 Scores::kRows < RowStats::kRows ? query % RowStats::kRows : 0);
  }

  __forceinline__ void hand_over(const Scores& saved_p) const {
    this->handover().store(saved_p.held);
    this->sync();
  }
  [[nodiscard]] __forceinline__ Scores take_over() const {
    this->sync();
    return {this->handover().load()};
  }

  template <bool kNeeded, class Layout>
  [[nodiscard]] __forceinline__ auto own_rows_if(SharedTile<Layout> tile) const {
    if constexpr (kNeeded) {
      return this->own_rows_of(tile);
    } else {
      return tile;
    }
  }

  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return tile_.sequence(problem_.forward);
  }

  Tile tile_;
  Range keys_;    // the warp's
  Range blocks_;  // of the queries that see any of the tile
};

}  // namespace tileattn::device
