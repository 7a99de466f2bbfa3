// FlashAttention-2's forward pass on mma.sync, ldmatrix and cp.async.
//
// Roles     A thread block owns B_r queries of one head, and each warp B_r / n_warps of them. All
//           threads share the copies. Keys are walked backwards, so that the one block which may
//           reach past their end comes first. Blocks that need a mask have a loop of their own.
// Shared    [ Q, at the end O ][ K ][ V ]
// Barriers  Two a block of keys. Each makes one tile visible and shows that the other is free:
//             K has arrived, V is free  ->  copy V       while S = Q Kᵀ
//             V has arrived, K is free  ->  copy next K  while softmax and O += P V
//           A warp stages O over its own rows of Q, which no other warp reads.
//           Each thread widens its own copies of e4m3 before the barrier.
#pragma once

#include "device/attention/dropout.cuh"
#include "device/attention/epilogue.cuh"
#include "device/attention/key_walk.cuh"
#include "device/attention/mask.cuh"
#include "device/attention/paged_keys.cuh"
#include "device/attention/score_function.cuh"
#include "device/attention/segments.cuh"
#include "device/attention/visible_keys.cuh"
#include "device/shared/ampere_rules.hpp"
#include "device/tile/copy.cuh"
#include "device/tile/gemm.cuh"

namespace tileattn::device {

template <auto kConfig, Variant kVariant>
class AmpereForward {
  static_assert(ampere::broken_rule(kConfig) == nullptr, "the config breaks a rule");

 public:
  using Arguments = AmpereForwardArguments;
  static constexpr int kThreads = ampere::threads(kConfig);
  static constexpr int kCtasPerSm = ampere::target_ctas_per_sm(kConfig);

  static __forceinline__ void run(const Arguments& arguments) {
    const Tile tile(arguments.problem, arguments.order[ptx::block_index() / kBlocksPerTile],
                    kQueries);
    if (tile.is_empty() || (kBlocksPerTile > 1 && first_column() >= arguments.problem.dim_v)) {
      return;
    }
    const Sequence& sequence = tile.sequence(arguments.problem);
    const Range queries{tile.first_query, min_of(tile.first_query + kQueries, sequence.queries)};
    const Range blocks = blocks_meeting<kKeys>(sequence.seen_by_any<kVariant>(queries));
    const HeadScalars<kVariant> scalars(arguments.problem, tile.batch, tile.head);

    // Hidden keys are taken to be clean, unless the result has a NaN.
#pragma unroll 1
    for (bool is_retry = false;; is_retry = true) {
      SegmentStorage storage;
      AmpereForward kernel(arguments, tile, blocks, is_retry, storage, scalars);
      if constexpr (kVariant.listed) {
        kernel.attend(ListedWalk(BlockList::of_queries<kQueries>(arguments.problem, tile)));
      } else if (blocks.end > blocks.begin) {
        kernel.attend(KeyWalk<kVariant, kKeys>{
            blocks, blocks_within<kKeys>(sequence.seen_by_all<kVariant>(queries))});
      }
      if (kernel.write()) return;
    }
  }

 private:
  static constexpr Element kElement = element_of(kConfig);
  static constexpr Element kKvElement = kVariant.kv_element(kElement);
  static constexpr int kQueries = kConfig.B_r;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kValueDim = value_width(ampere::value_columns(kConfig), kVariant);
  static constexpr int kBlocksPerTile = ampere::blocks_per_tile(kConfig);
  static constexpr int kWarpQueries = kQueries / kConfig.n_warps;
  static constexpr bool kAsync = kConfig.async_copy;
  static constexpr bool kEager = kConfig.eager_load_blocks;

  using QLayout = TileLayout<kElement, kQueries, kDim, kConfig.swizzled>;
  using KLayout = TileLayout<kElement, kKeys, kDim, kConfig.swizzled>;
  using VLayout = TileLayout<kElement, kKeys, kValueDim, kConfig.swizzled>;
  using OLayout = TileLayout<kElement, kQueries, kValueDim, kConfig.swizzled>;
  using QCopy = TileCopy<QLayout, kQueries, kThreads, const char, kVariant.q_element(kElement)>;
  template <class Layout>
  using KvCopy = TileCopy<Layout, kKeys, kThreads, const char, kKvElement>;
  using Tile = QueryTile<kElement, kVariant>;
  using Scores = Accumulator<kWarpQueries, kKeys>;
  using Output = Accumulator<kWarpQueries, kValueDim>;
  using Segments = FinishedSegments<kVariant.invariant || kVariant.long_rows, kKeys, Output>;
  using SegmentStorage = typename LocalSegments<Output>::Storage;

  template <int kInner, int kFragments>
  using SlicedGemm = Gemm<kElement, kInner, kFragments == 0 ? kInner : 8 * kFragments,
                          kConfig.mma_double_buffer_loads>;
  using QkGemm = SlicedGemm<kDim, kConfig.K_mma_load_K_tiles>;
  using PvGemm = SlicedGemm<kKeys, kConfig.V_mma_load_K_tiles>;

  /// The first block visited is the only one that can reach past the last visible key. One step
  /// serves all blocks of a list.
  enum class Block { first, masked, plain, listed };

  __forceinline__ AmpereForward(const Arguments& arguments, const Tile& tile, Range blocks,
                                bool is_retry, SegmentStorage& storage,
                                const HeadScalars<kVariant>& scalars)
      : arguments_(arguments),
        tile_(tile),
        warp_row_(static_cast<int>(warp()) * kWarpQueries),
        last_block_(blocks.begin),
        is_retry_(is_retry),
        k_copy_(kv_copy(k_tile(), arguments.k, kVariant.listed ? 0 : blocks.end - 1, 0)),
        v_copy_(
            kv_copy(v_tile(), arguments.v, kVariant.listed ? 0 : blocks.end - 1, first_column())),
        scalars_(scalars),
        softmax_(scalars.get()),
        storage_(storage) {
    output_.clear();
  }

  __forceinline__ void attend(KeyWalk<kVariant, kKeys> walk) {
    const int block = walk.first_block();
    const auto q = begin(block);
    step<Block::first>(q, block, !walk.unmasked.holds(block));
    walk.for_each_later_block_by_phase([&](int later) { step<Block::masked>(q, later, true); },
                                       [&](int later) { step<Block::plain>(q, later, false); });
  }

  __forceinline__ void attend(ListedWalk walk) {
    next_ = walk.list[walk.first_block()];
    const auto q = begin(next_.block);
    walk.for_each_block([&](int place) {
      const ListEntry entry = next_;
      next_ = place > 0 ? walk.list[place - 1] : ListEntry{-1};
      mask_ = {arguments_.problem, tile_, entry.code, warp_row_ / kWarpQueries};
      if (place < walk.first_block()) {
        await_k<Block::listed>(entry.block);
        end_segment_before(walk, place);
      }
      step<Block::listed>(q, entry.block, false);
    });
  }

  /// Gives the warp's queries, once they and the first keys have arrived.
  __forceinline__ auto begin(int block) {
    copy_q();
    copy_k<Block::first>(block);
    if constexpr (kVariant.fp8 == Fp8::qkv) {
      ptx::wait_for_copies<0>();
      QCopy::widen(q_tile());
    }
    await_copy(k_tile());
    return q_operand();
  }

  template <Block kBlock>
  __forceinline__ void await_k(int block) {
    if constexpr (!kEager) copy_k<kBlock>(block);
    await_copy(k_tile());
  }

  __forceinline__ void end_segment_before(const auto& walk, int block) {
    if (Segments::begin_with(walk, block)) [[unlikely]] {
      segments_.add(softmax_, output_, LocalSegments<Output>(storage_));
    }
  }

  template <Block kBlock, class Q>
  __forceinline__ void step(const Q& q, int block, bool needs_mask) {
    constexpr bool kIsLater = kBlock == Block::masked || kBlock == Block::plain;
    if constexpr (kIsLater) await_k<kBlock>(block);
    if constexpr (kEager) copy_v<kBlock>(block);
    // A mask replaces the scores of a hidden key, but a bias of -inf is added to them.
    if constexpr (kVariant.bias != Bias::none) clear_hidden(k_tile(), block);
    const ScoreFunction<kElement, kVariant, Scores> score_function(
        arguments_.problem, scalars_.get(), tile_, first_warp_query(), block * kKeys);
    Scores scores;
    scores.clear();
    QkGemm::into(scores, q, as_right_transposed(k_tile()));
    score_function.apply_to(scores);
    if constexpr (!kEager) copy_v<kBlock>(block);
    await_copy(v_tile());
    if constexpr (kVariant.listed) {
      if (kEager && next_.block >= 0) copy_k<Block::listed>(next_.block);
      mask_.apply_to(scores, arguments_.problem, tile_, first_warp_query(), block * kKeys);
    } else if (kEager && block > last_block_) {
      copy_k<Block::plain>(block - 1);
    }
    if (needs_mask) mask<kVariant>(scores, sequence(), first_warp_query(), block * kKeys);
    if constexpr (kIsLater) end_segment_before(KeyWalk<kVariant, kKeys>{}, block);
    auto p = softmax_.template update<kBlock == Block::first>(scores, output_);
    if constexpr (kVariant.dropout) {
      DropoutMask<Scores>(arguments_.problem, tile_, first_warp_query(), block * kKeys).apply_to(p);
    }
    if constexpr (kVariant.hides_keys()) clear_hidden(v_tile(), block);
    PvGemm::into(output_, p, as_right(v_tile()));
  }

  /// False if the tile needs a retry.
  __forceinline__ bool write() {
    segments_.hand_back(softmax_, output_, [&] { return LocalSegments<Output>(storage_); });
    RowResult results[Output::kLaneRows];
    softmax_.template finish<kVariant.sinks>(
        output_, results, [&](int /*i*/) { return tile_.sink; },
        scalars_.gain() * dropout_gain<kVariant>(arguments_.problem));
    if (kVariant.hides_keys() && !is_retry_ && ptx::any_thread(has_nan(output_))) return false;
    write_results(output_, results, SharedTile<OLayout>{warp_q_tile().address}, arguments_.problem,
                  tile_, first_warp_query(), Below{sequence().queries - first_warp_query()},
                  columns(value_columns()), first_column());
    return true;
  }

  __forceinline__ void copy_q() const {
    const int first = tile_.first_query;
    const auto& q = arguments_.q;
    QCopy(q_tile(), q.at(tile_.batch, tile_.head, tile_.first_query_row() + first), q.row_stride)
        .template load<kAsync>(Below{sequence().queries - first}, columns(arguments_.problem.dim));
  }

  template <Block kBlock>
  __forceinline__ void copy_k(int block) {
    if constexpr (kVariant.paged) {
      copy_from_cache<kThreads, kAsync>(k_tile(), arguments_.k, arguments_.problem, tile_,
                                        block * kKeys, columns(arguments_.problem.dim));
    } else {
      copy_next<kBlock == Block::first>(k_copy_, arguments_.problem.dim, block);
    }
  }

  template <Block kBlock>
  __forceinline__ void copy_v(int block) {
    if constexpr (kVariant.paged) {
      Tensor<const char> own_columns = arguments_.v;
      own_columns.data += bytes_of(kKvElement, first_column());
      copy_from_cache<kThreads, kAsync>(v_tile(), own_columns, arguments_.problem, tile_,
                                        block * kKeys, columns(value_columns()));
    } else {
      copy_next<kBlock == Block::first || (kBlock == Block::masked && kVariant.windowed)>(
          v_copy_, value_columns(), block);
    }
  }

  /// Copies a block of K or V, and moves on to the one before it, or in a list back to block 0.
  template <bool kMayBeHidden, class Layout>
  __forceinline__ void copy_next(KvCopy<Layout>& copy, int dim, int block) const {
    if constexpr (kVariant.listed) copy.move(block * kKeys);
    if constexpr (kMayBeHidden || kVariant.listed) {
      copy.template load<kAsync>(VisibleKeys(arguments_.problem, tile_, block * kKeys),
                                 columns(dim));
    } else {
      copy.template load<kAsync>(Whole{}, columns(dim));
    }
    copy.move(kVariant.listed ? -block * kKeys : -kKeys);
  }

  template <class Layout>
  __forceinline__ void clear_hidden(SharedTile<Layout> tile, int block) const {
    if (is_retry_) [[unlikely]] {
      const Tile own = tile_.afresh();
      const Range queries{own.first_query, own.first_query + kQueries};
      MaskedKeys<kElement, kVariant, kKeys, kThreads>(arguments_.problem, own,
                                                      ptx::afresh(block) * kKeys, queries)
          .clear(tile);
      ptx::sync_block();
    }
  }

  template <class Layout>
  static __forceinline__ void await_copy(SharedTile<Layout> tile) {
    if constexpr (kAsync) ptx::wait_for_copies<0>();
    KvCopy<Layout>::widen(tile);
    ptx::sync_block();
  }

  /// The warp's queries: in registers from now on, or read anew at each step.
  [[nodiscard]] __forceinline__ auto q_operand() const {
    const auto in_shared = as_left<kWarpQueries>(warp_q_tile());
    if constexpr (kConfig.Q_mma_load_K_tiles == 0) {
      return in_shared.template slice<kDim>(0);
    } else {
      return in_shared;
    }
  }

  static __forceinline__ auto columns(int dim) { return columns_of<kVariant.narrow>(dim); }

  template <class Layout>
  [[nodiscard]] __forceinline__ KvCopy<Layout> kv_copy(SharedTile<Layout> to,
                                                       const Tensor<const char>& from, int block,
                                                       int column) const {
    const int kv_head = tile_.kv_head(arguments_.problem);
    const int row = tile_.first_key_row() + block * kKeys;
    return {to, from.at(tile_.batch, kv_head, row) + bytes_of(kKvElement, column), from.row_stride};
  }

  /// This block's part of V and O begins here, and that many columns exist from there on.
  static __forceinline__ int first_column() {
    return ptx::block_index() % kBlocksPerTile * kValueDim;
  }
  [[nodiscard]] __forceinline__ int value_columns() const {
    return arguments_.problem.dim_v - first_column();
  }

  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return tile_.sequence(arguments_.problem);
  }
  [[nodiscard]] __forceinline__ int first_warp_query() const {
    return tile_.first_query + warp_row_;
  }

  static __forceinline__ SharedTile<QLayout> q_tile() { return {ptx::shared_memory()}; }
  static __forceinline__ SharedTile<KLayout> k_tile() { return {q_tile().end()}; }
  static __forceinline__ SharedTile<VLayout> v_tile() { return {k_tile().end()}; }
  [[nodiscard]] __forceinline__ SharedTile<QLayout> warp_q_tile() const {
    return q_tile().from_row(warp_row_);
  }

  const Arguments& arguments_;
  Tile tile_;
  int warp_row_;  // the warp's first row within the tile
  int last_block_;
  bool is_retry_;
  ListEntry next_;  // of a listed walk; its block is -1 at the end
  ListedMask<Scores, kConfig.n_warps> mask_;
  KvCopy<KLayout> k_copy_;
  KvCopy<VLayout> v_copy_;
  const HeadScalars<kVariant>& scalars_;
  OnlineSoftmax<kElement, Output::kLaneRows, kConfig.optimized_softmax> softmax_;
  SegmentStorage& storage_;
  Segments segments_;
  Output output_;
};

}  // namespace tileattn::device
