// Attention of a few tokens over a cache, which is bound by memory. It runs on every card.
//
// Roles     Each warp works alone. Its 16 rows are some tokens of the heads of one group, so their
// K
//           and V are read once. The warps of a team have the same keys of all KV heads, and so
//           read whole pages together. Every warp adds up the lengths to find its team's stretch.
// Shared    [ stages of K and V ] for each warp
// Barriers  None but the warp's own.
#pragma once

#include "device/attention/mask.cuh"
#include "device/attention/paged_keys.cuh"
#include "device/attention/request.cuh"
#include "device/attention/score_modifiers.cuh"
#include "device/attention/softmax.cuh"
#include "device/ptx/dependency.cuh"
#include "device/shared/decode_arguments.hpp"
#include "device/tile/gemm.cuh"
#include "device/tile/scan.cuh"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
class Decode {
 public:
  using Arguments = DecodeArguments;
  static constexpr int kThreads = 32 * kConfig.warps();
  static constexpr int kCtasPerSm = 2;

  static __forceinline__ void run(const Arguments& arguments) {
    ptx::wait_for_earlier_kernels();
    ptx::let_later_kernels_start();
    const u32 own_warp = warp();
    const auto [team, member] =
        arguments.team_size.divide(ptx::block_index() * kConfig.warps() + own_warp);
    if (team < arguments.teams) Decode(arguments, own_warp, member).work(team);
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kRows = DecodeConfig::kRows;
  static constexpr int kStages = DecodeConfig::kStages;
  static constexpr int kKeys = kConfig.keys();
  static constexpr int kTokens = kConfig.tokens();
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kValueDim = kVariant.slim_values ? kSlimValueColumns : kDim;
  static_assert(kConfig.heads <= 8 || !(kVariant.alibi || kVariant.sinks),
                "a lane has one slope and one sink");

  using Sample = Request<kElement, kVariant>;
  using KTile = SharedTile<TileLayout<kKeys, kDim, true>>;
  using VTile = SharedTile<TileLayout<kKeys, kValueDim, true>>;
  using Products = Accumulator<kRows, kKeys>;
  using Output = Accumulator<kRows, kValueDim>;
  using Softmax = OnlineSoftmax<Output::kLaneRows, true>;

  /// To the masks and modifiers a row is its token.
  struct Scores : Products {
    static __forceinline__ int row(int i, u32 own = lane()) {
      return Products::row(i, own) / kConfig.heads;
    }
  };

  __forceinline__ Decode(const Arguments& arguments, u32 own_warp, int member)
      : arguments_(arguments),
        problem_(arguments.problem),
        stages_(ptx::shared_memory() + own_warp * (kConfig.shared_bytes() / kConfig.warps())) {
    const auto [kv_head, tile] = arguments.group_tiles.divide(member);
    const int group = problem_.group.value();
    heads_ = {kv_head * group + tile * kConfig.heads, (kv_head + 1) * group};
  }

  __forceinline__ void work(int team) const {
    const auto steps_of = [&](int index) {
      if (index >= problem_.ragged.samples) return 0;
      const Sample request(problem_, index);
      const Range blocks = request.template blocks<kKeys>();
      return ceil_div(request.tokens(problem_), kTokens) * (blocks.end - blocks.begin);
    };
    const int all_steps = sum_of_items(problem_.ragged.samples, steps_of);
    const int stretch = stretch_steps(all_steps, arguments_.teams);
    const Range own{team * stretch, min_of((team + 1) * stretch, all_steps)};
    if (own.begin >= own.end) return;

    for (auto [index, start] = find_item(own.begin, problem_.ragged.samples, steps_of); start < own.end; ++index) {
      const Sample request(problem_, index);
      const Range blocks = request.template blocks<kKeys>();
      for (int tile = 0; tile * kTokens < request.tokens(problem_); ++tile) {
        const Range unit{start, start + blocks.end - blocks.begin};
        start = unit.end;
        if (!unit.meets(own)) continue;
        const int ordinal = index * arguments_.units_per_request + tile;
        const Stint stint = arguments_.has_fixed_pieces
                                ? fixed_stint(ordinal, unit, team, stretch)
                                : balanced_stint(ordinal, unit, team, stretch);
        if (stint.steps.begin >= stint.steps.end) continue;
        attend(request, tile * kTokens, blocks.begin, stint);
        if (stint.steps.begin == 0 && heads_.begin == 0 && lane() == 0) note(ordinal, stint.pieces);
      }
    }
  }

  __forceinline__ void attend(Sample request, int first_token, int first_block,
                              const Stint& stint) const {
    request.turn_to(problem_, min_of(head_of(0), heads_.end - 1));
    const auto first_key = [&](int step) { return (first_block + step) * kKeys; };
    const auto copy = [&](int step) {
      if (step >= stint.steps.end) {
        ptx::commit_copies();
        ptx::commit_copies();
        return;
      }
      copy_from_cache<32, true>(k_tile(step), arguments_.k, problem_, request, first_key(step),
                                Below{problem_.dim});
      copy_from_cache<32, true>(v_tile(step), arguments_.v, problem_, request, first_key(step),
                                Below{problem_.dim_v});
    };
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 1; ++ahead) copy(stint.steps.begin + ahead);

    const auto q = load_q(request, first_token);
    const Sequence& sequence = request.own_sequence;
    const Range clear = sequence.seen_by_all<kVariant>({first_token, first_token + kTokens});
    int slot = stint.slot;
    for (int step = stint.steps.begin; step < stint.steps.end;) {
      Softmax softmax(problem_.scaling);
      Output output;
      output.clear();
      const bool is_first_piece = step == 0;
#pragma unroll 1
      for (const int end = min_of(step + stint.piece_steps, stint.steps.end); step < end; ++step) {
        ptx::wait_for_copies<2 * (kStages - 2)>();
        ptx::sync_warp();  // this step's stage has arrived, and the last one's is free
        copy(step + kStages - 1);

        const Range keys{first_key(step), first_key(step) + kKeys};
        Scores scores;
        scores.clear();
        Gemm<kElement, kDim, 32, false>::into(scores, q, as_right_transposed(k_tile(step)));
        ScoreModifiers<kElement, kVariant, Scores>(problem_, request, first_token, keys.begin)
            .apply_to(scores);
        if (!clear.covers(keys)) mask<kVariant>(scores, sequence, first_token, keys.begin);
        softmax.template update<false>(scores, output);
        Gemm<kElement, kKeys, 16, false>::into(output, to_operand<kElement>(scores),
                                               as_right(v_tile(step)));
      }

      float lse[Output::kLaneRows];
      const float sink =
          kVariant.sinks && is_first_piece ? request.read(problem_.sinks) : -ptx::infinity();
      softmax.template finish<kVariant.sinks>(output, lse, sink, 1);
      write(output, lse, request, first_token, stint.pieces.count > 1 ? slot++ : -1);
    }
    ptx::wait_for_copies<0>();
    ptx::sync_warp();
  }

  /// Rows and columns that do not exist get zeros.
  [[nodiscard]] __forceinline__ Operand<kRows, kDim> load_q(const Sample& request,
                                                            int first_token) const {
    Operand<kRows, kDim> q;
    q.fill_pairs({0, kDim}, [&](int i, int j) {
      const int token = first_token + Scores::row(i);
      const int column = Products::column(j);
      if (!exists(request, token, i) || column >= problem_.dim) return 0U;
      return ptx::load_bits<4>(
          arguments_.q.at(request.sample, head_of(i), request.first_query_row() + token) +
          2 * column);
    });
    return q;
  }

  /// To a slot or, if that is -1, to the output.
  __forceinline__ void write(const Output& output, const float (&lse)[Output::kLaneRows],
                             const Sample& request, int first_token, int slot) const {
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      const int token = first_token + Scores::row(i);
      if (!exists(request, token, i)) continue;
      const int row = request.first_query_row() + token;
      char* const values = slot < 0 ? problem_.out.at(request.sample, head_of(i), row)
                                    : arguments_.row_in(slot, Scores::row(i), head_of(i));
#pragma unroll
      for (int j = 0; j < Output::kLaneColumns; j += 2) {
        const int column = Output::column(j);
        if (column >= problem_.dim_v) continue;
        if (slot < 0) {
          ptx::store_global(values + 2 * column,
                            as_float(ptx::pack<kElement>(output(i, j), output(i, j + 1))));
        } else {
          ptx::store_global(values + 4 * column, output(i, j));
          ptx::store_global(values + 4 * column + 4, output(i, j + 1));
        }
      }
      if (Output::column(0) != 0) continue;
      if (slot >= 0) {
        ptx::store_global(values + 4 * problem_.dim_v, lse[i]);
      } else if (problem_.lse.data != nullptr) {
        ptx::store_global(problem_.lse.at(request.sample, head_of(i), row), lse[i]);
      }
    }
  }

  __forceinline__ void note(int ordinal, Pieces pieces) const {
    char* const entry = arguments_.pieces + ordinal * sizeof(Pieces);
    ptx::store_global(entry, as_float(pieces.first_slot));
    ptx::store_global(entry + sizeof(int), as_float(pieces.count));
  }

  [[nodiscard]] __forceinline__ int head_of(int i) const {
    return heads_.begin + Products::row(i) % kConfig.heads;
  }
  [[nodiscard]] __forceinline__ bool exists(const Sample& request, int token, int i) const {
    return token < request.own_sequence.queries && head_of(i) < heads_.end;
  }

  [[nodiscard]] __forceinline__ KTile k_tile(u32 step) const {
    return {stages_ + step % kStages * kKeys * kDim * 4};
  }
  [[nodiscard]] __forceinline__ VTile v_tile(u32 step) const { return {k_tile(step).end()}; }

  const Arguments& arguments_;
  const ForwardProblem& problem_;
  u32 stages_;
  Range heads_;  // from the warp's first to the end of its group
};

}  // namespace tileattn::device
