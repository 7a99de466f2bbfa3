// The work tiles of the Hopper forward kernels, and the rows that a warp has of one.
#pragma once

#include "device/attention/key_walk.cuh"
#include "device/attention/mask.cuh"
#include "device/attention/query_tile.cuh"
#include "device/attention/softmax_state.cuh"
#include "device/kernels/sm90/folded_rows.cuh"
#include "device/shared/hopper_rules.hpp"
#include "device/tile/copy.cuh"
#include "device/tile/pipeline.cuh"

namespace tileattn::device::hopper {

/// What the tile schedulers need to know of a kernel.
template <auto kConfig, Variant kVariant>
struct ForwardWork {
  /// Of the output.
  static constexpr Element kElement = element_of(kConfig) != Element::e4m3 ? element_of(kConfig)
                                      : kVariant.writes_fp16               ? Element::fp16
                                                                           : Element::bf16;
  static constexpr int kQueries = kConfig.B_r;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kValueDim = value_width(kDim, kVariant);
  static constexpr bool kIsDense = kVariant.batching == Batching::dense;
  /// Such a batch may mix prefill and decoding. The producer's whole warp finds each tile.
  static constexpr bool kIsMixed = kVariant.paged && kVariant.batching == Batching::packed;
  /// Whether the loaders widen e4m3 keys and values for 16-bit GEMMs.
  static constexpr bool kWidens = kVariant.fp8 == Fp8::kv;
  static constexpr bool kRetries = kVariant.hides_keys();
  /// The first and the last box that TMA copies may hold hidden keys.
  static constexpr bool kClearsValues = kVariant.has_uncut_blocks() && !kVariant.scattered;
  static constexpr bool kMayMulticast = kConfig.cluster == 2 && kIsDense && !kRetries;
  /// Finding a work tile takes about as long as so many blocks. One that is drawn earlier than that
  /// might have gone to an idle SM.
  static constexpr int kBlocksAhead = 2;

  using Tile = QueryTile<kElement, kVariant>;
  using Walk = typename OneOf<kVariant.listed, ListedWalk, KeyWalk<kVariant, kKeys>>::Type;

  struct WorkTile : Walk {
    [[nodiscard]] __forceinline__ bool exists() const { return this->blocks.end > 0; }
    [[nodiscard]] __forceinline__ int first_key(int block) const {
      return this->number_of(block) * kKeys - spare_keys(tile.own_sequence);
    }
    [[nodiscard]] __forceinline__ Range visible_in(int block) const {
      const Range keys = tile.own_sequence.template visible<kVariant>().from(first_key(block));
      return {clamp(keys.begin, 0, kKeys), clamp(keys.end, 0, kKeys)};
    }

    Tile tile;
    int heads = 1;  ///< that exist, if it is folded
    int slot = -1;  ///< for its result, if it is a KV split
    int is_retry = 0;
    int filler = 0;  ///< so that it is whole chunks
  };

  static __forceinline__ int spare_queries(const Sequence& sequence) {
    return Alignment::of_hopper_forward(kVariant).spare_queries<kQueries>(sequence);
  }
  static __forceinline__ int spare_keys(const Sequence& sequence) {
    return Alignment::of_hopper_forward(kVariant).spare_keys<kKeys, kVariant>(sequence);
  }
  static_assert(!kVariant.listed || !kVariant.folded);
  static_assert(!kWidens || kVariant.scattered);
  static_assert(kVariant.fp8 == Fp8::none || !kRetries);
  static_assert(kIsDense || kVariant.windowed, "the spare keys need a mask");

  /// Whether it runs beside the decode kernel, which has waited for the earlier ones.
  static __forceinline__ bool joins_decode(const ForwardProblem& problem) {
    return kIsMixed && problem.pages.most_decoded > 0;
  }

  static __forceinline__ u32 cluster_size(const HopperForwardArguments& arguments) {
    return kMayMulticast && arguments.multicast != Multicast::none ? 2 : 1;
  }
};

/// A base for a warp that has 16 rows of each work tile, from row 16 · `warp` on.
template <auto kConfig, Variant kVariant>
class WarpRows {
 protected:
  using Work = ForwardWork<kConfig, kVariant>;

  __forceinline__ WarpRows(const HopperForwardArguments& arguments, int warp)
      : problem_(arguments.problem), folding_(arguments.folding), warp_(warp) {}

  /// Moves on to the head of the warp's first row. A warp beyond the heads that exist works along,
  /// and writes nothing.
  __forceinline__ void take_own_head() {
    if constexpr (kVariant.folded) {
      auto& tile = work_.tile;
      const int before = folding_.place_of(16 * warp_).head;
      tile.head += min_of(before, work_.heads - 1);
      work_.heads -= before;
      if (tile.is_in_batch(problem_)) tile.set_head(problem_, tile.head);
#pragma unroll
      for (int i = 0; kVariant.sinks && i < Rows::kLaneRows; ++i) {
        const int later = min_of(own_rows().head_of(Rows::row(i)), max_of(work_.heads - 1, 0));
        sinks_[i] = read_of_head<Work::kElement>(problem_.sinks, tile.batch, tile.head + later);
      }
    }
  }

  /// Which of the warp's rows exist.
  [[nodiscard]] __forceinline__ auto own_rows() const {
    if constexpr (kVariant.folded) {
      return FoldedRows{folding_, work_.tile.first_query, first_row(), work_.heads};
    } else {
      return Range{0, work_.tile.sequence(problem_).queries}.from(first_query());
    }
  }

  [[nodiscard]] __forceinline__ auto own_queries() const {
    if constexpr (kVariant.folded && !kVariant.scores_differ_by_head()) {
      return own_rows();
    } else {
      return ConsecutiveQueries<Rows>{first_query()};
    }
  }

  [[nodiscard]] __forceinline__ int first_query() const {
    return work_.tile.first_query + first_row();
  }

  /// Of the lane's row i.
  [[nodiscard]] __forceinline__ float sink_of(int i) const {
    return kVariant.folded ? sinks_[i] : work_.tile.sink;
  }

  /// To the work tile's slot. The output begins with `first_column`.
  template <class Softmax, class Output>
  __forceinline__ void write_split(const Softmax& softmax, Output& output,
                                   int first_column = 0) const {
    PartialOutput<Output, Output::kLaneRows> split{output};
    softmax.finish_split(split);
    const u32 own = lane_afresh();
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      if constexpr (kVariant.dropout) split.values.scale_row(i, problem_.dropout.gain);
      const int row = Output::row(i, own);
      if (!own_rows().holds(row)) continue;
      char* const to = folding_.slots.row(work_.slot, 16 * warp_ + row, problem_.dim_v);
      split.template store_row<is_wide(kConfig.d_head)>(i, to, problem_.dim_v,
                                                        Below{problem_.dim_v}, own, first_column);
    }
    output = split.values;  // or both would take registers
  }

  const ForwardProblem& problem_;
  const Folding& folding_;
  int warp_;
  typename Work::WorkTile work_;

 private:
  using Rows = Accumulator<16, Work::kKeys>;

  /// The warp's, among those of its head.
  [[nodiscard]] __forceinline__ int first_row() const {
    return kVariant.folded ? folding_.place_of(16 * warp_).query : 16 * warp_;
  }

  float sinks_[Rows::kLaneRows];  // of a folded tile
};

}  // namespace tileattn::device::hopper
