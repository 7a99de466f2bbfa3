// The forward pass for sequences whose keys fit one small block. It is bound by memory.
//
// Roles     A warp owns one head of one sequence, or a part of its queries if the heads are few.
//           Neighbouring warps own neighbouring heads, so that they read whole rows together. A
//           warp loads K and V once, and walks its queries 16 at a time. An SM holds many warps, so
//           some are loading while the others compute.
// Shared    For each warp [ K ][ V ][ Q of the even steps ][ Q of the odd steps ]
//           A step stages its O over its Q.
// Barriers  None but the warp's own.
#pragma once

#include "device/attention/dropout.cuh"
#include "device/attention/epilogue.cuh"
#include "device/attention/mask.cuh"
#include "device/attention/score_function.cuh"
#include "device/attention/softmax.cuh"
#include "device/attention/visible_keys.cuh"
#include "device/shared/short_arguments.hpp"
#include "device/tile/copy.cuh"
#include "device/tile/gemm.cuh"

namespace tileattn::device {

/// How many thread blocks the compiler must leave registers for: as many as fit beside S, O, and
/// the entries of a bias and a mask.
constexpr int short_ctas_per_sm(ShortConfig config, Variant variant) {
  constexpr int kOtherRegisters = 56;
  const int registers =
      (config.d_head + (1 + score_operands(variant)) * config.keys) / 2 + kOtherRegisters;
  return min_of(blocks_in_registers(config.warps(), registers),
                config.blocks_in(kMostSharedBytesPerSm));
}

template <ShortConfig kConfig, Variant kVariant>
class ShortForward {
  static_assert(kVariant.batching != Batching::packed && !kVariant.paged);

 public:
  using Arguments = ShortForwardArguments;
  static constexpr int kThreads = 32 * kConfig.warps();
  static constexpr int kCtasPerSm = short_ctas_per_sm(kConfig, kVariant);

  static __forceinline__ void run(const Arguments& arguments) {
    const u32 own_warp = warp();
    const int index = ptx::block_index() * kConfig.warps() + static_cast<int>(own_warp);
    ptx::wait_for_earlier_kernels();
    ptx::let_later_kernels_start();
    if (index >= arguments.warps) return;
    const auto [parts, head] = arguments.heads.divide(index);
    const auto [batch, part] = arguments.parts.divide(parts);
    const Tile tile(arguments.problem, {batch, head, part}, arguments.part_queries);
    const ShortForward kernel(arguments, tile,
                              ptx::shared_memory() + own_warp * kConfig.warp_bytes());
    kernel.attend();
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kStep = ShortConfig::kStep;
  static constexpr int kStages = ShortConfig::kQueryStages;

  using QLayout = TileLayout<kElement, kStep, kDim>;
  using KvLayout = TileLayout<kElement, kKeys, kDim>;
  using Tile = QueryTile<kElement, kVariant>;
  using Scores = Accumulator<kStep, kKeys>;
  using Output = Accumulator<kStep, kDim>;

  __forceinline__ ShortForward(const Arguments& arguments, const Tile& tile, u32 shared)
      : arguments_(arguments), problem_(arguments.problem), tile_(tile), k_tile_{shared} {}

  __forceinline__ void attend() const {
    copy_keys(k_tile_, arguments_.k, problem_.dim);
    copy_keys(v_tile(), arguments_.v, problem_.dim_v);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) copy_q(tile_.first_query + stage * kStep);
    if constexpr (kVariant.hides_keys()) clear_masked_keys();

#pragma unroll 1
    for (int first_query = tile_.first_query; first_query < end_query(); first_query += kStep) {
      step(first_query);
      ptx::sync_warp();  // O has left the stage
      copy_q(first_query + kStages * kStep);
    }
  }

  __forceinline__ void step(int first_query) const {
    const ScoreFunction<kElement, kVariant, Scores, true> score_function(problem_, tile_,
                                                                         first_query, 0);
    await_copies();
    Scores scores;
    scores.clear();
    Gemm<kElement, kDim, 16, false>::into(scores, as_left<kStep>(q_tile(first_query)),
                                          as_right_transposed(k_tile_));
    score_function.apply_to(scores);
    const Range queries{first_query, first_query + kStep};
    if (!sequence().template seen_by_all<kVariant>(queries).covers({0, kKeys})) {
      mask<kVariant>(scores, sequence(), first_query, 0);
    }

    Output output;
    output.clear();
    OnlineSoftmax<kElement, Output::kLaneRows> softmax(problem_.scalars);
    auto p = softmax.template update<true>(scores, output);
    if constexpr (kVariant.dropout)
      DropoutMask<Scores>(problem_, tile_, first_query, 0).apply_to(p);
    Gemm<kElement, kKeys, 16, false>::into(output, p, as_right(v_tile()));

    RowResult results[Output::kLaneRows];
    softmax.template finish<kVariant.sinks>(
        output, results, [&](int /*i*/) { return tile_.sink; }, dropout_gain<kVariant>(problem_));
    write_results(output, results, q_tile(first_query), problem_, tile_, first_query,
                  Below{sequence().queries - first_query}, columns(problem_.dim_v));
  }

  __forceinline__ void copy_keys(SharedTile<KvLayout> to, const Tensor<const char>& from,
                                 int dim) const {
    const char* corner = from.at(tile_.batch, tile_.kv_head(problem_), tile_.first_key_row());
    TileCopy<KvLayout, kKeys, 32, const char>(to, corner, from.row_stride)
        .template load<true>(VisibleKeys(problem_, tile_, 0), columns(dim));
  }

  /// Past the last query it commits an empty group, so that every step waits alike.
  __forceinline__ void copy_q(int first_query) const {
    const int rows = end_query() - first_query;
    if (rows <= 0) return ptx::commit_copies();
    const auto& q = arguments_.q;
    TileCopy<QLayout, kStep, 32, const char>(q_tile(first_query),
                                             q.at(tile_.batch, tile_.head, first_query),
                                             q.row_stride, lane_afresh())
        .template load<true>(Below{rows}, columns(problem_.dim));
  }

  /// All steps share K and V, so checking them once costs less than being ready to retry.
  __forceinline__ void clear_masked_keys() const {
    const MaskedKeys<kElement, kVariant, kKeys, 32> masked(problem_, tile_, 0,
                                                           {tile_.first_query, end_query()});
    await_copies();
    // A mask replaces the scores of a hidden key, but a bias of -inf is added to them.
    if constexpr (kVariant.bias != Bias::none) masked.clear(k_tile_);
    masked.clear(v_tile());
  }

  /// For all but the Q of later steps.
  static __forceinline__ void await_copies() {
    ptx::wait_for_copies<kStages - 1>();
    ptx::sync_warp();
  }

  static __forceinline__ auto columns(int dim) { return columns_of<kVariant.narrow>(dim); }

  [[nodiscard]] __forceinline__ int end_query() const {
    return min_of(tile_.first_query + arguments_.part_queries, sequence().queries);
  }

  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return tile_.sequence(problem_);
  }

  [[nodiscard]] __forceinline__ SharedTile<KvLayout> v_tile() const { return {k_tile_.end()}; }
  [[nodiscard]] __forceinline__ SharedTile<QLayout> q_tile(u32 first_query) const {
    return {v_tile().end() + first_query / kStep % kStages * QLayout::kBytes};
  }

  const Arguments& arguments_;
  const ForwardProblem& problem_;
  const Tile& tile_;
  SharedTile<KvLayout> k_tile_;
};

}  // namespace tileattn::device
