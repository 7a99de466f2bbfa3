// The rows of a warp of the decode kernel: each is one head of one token. Where they are read, and
// where their results go.
#pragma once

#include "device/attention/softmax_state.cuh"
#include "device/kernels/decode/work_tile.cuh"
#include "device/tile/copy.cuh"
#include "device/tile/fp8_operands.cuh"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
class DecodeRows {
  using WorkTile = DecodeWorkTile<kConfig, kVariant>;

 public:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kLaneRows = min_of(kConfig.rows, DecodeConfig::kWarpRows) / 8;
  static constexpr int kValueDim = value_width(kConfig.d_head, kVariant);
  using Queries = Operand<16, kConfig.d_head>;
  /// Column warps take turns at groups of 16 columns, which count from the warp's first_column().
  struct Output : Accumulator<16, kValueDim / kConfig.column_warps()> {
    static __forceinline__ int column(int j, u32 own = lane()) {
      if constexpr (kConfig.keeps_fp8 != 0) return fp8_column(j, own);
      return j / 4 * 16 * kConfig.column_warps() + Accumulator<16, 16>::column(j % 4, own);
    }
  };
  using Result = PartialOutput<Output, kLaneRows>;

  /// `rank` is the warp's place among those of its partition.
  __forceinline__ DecodeRows(const DecodeArguments& arguments, u32 rank)
      : arguments_(arguments), problem_(arguments.problem) {
    const auto [kv_head, tile] = arguments.group_tiles.divide(rank / kConfig.tile_warps());
    const int first_row =
        rank % kConfig.tile_warps() / kConfig.column_warps() * DecodeConfig::kWarpRows;
    const int group = problem_.group.value();
    kv_head_ = kv_head;
    heads_ = {kv_head * group + tile * kConfig.heads + first_row % kConfig.heads,
              (kv_head + 1) * group};
    tokens_before_ = first_row / kConfig.heads;
    first_column_ = 16 * static_cast<int>(rank % kConfig.column_warps());
  }

  static __forceinline__ auto columns(int dim) { return columns_of<kVariant.narrow>(dim); }

  [[nodiscard]] __forceinline__ int first_token(const WorkTile& work) const {
    return work.first_token + tokens_before_;
  }
  /// Counted from the warp's first.
  static __forceinline__ int token_of(int i, u32 own = lane()) {
    return Output::row(i, own) / kConfig.heads;
  }
  /// A row that does not exist repeats one that does, and is never written.
  [[nodiscard]] __forceinline__ int head_of(int i) const {
    return min_of(any_head_of(i), heads_.end - 1);
  }
  [[nodiscard]] __forceinline__ Range heads() const {
    return {heads_.begin, min_of(heads_.begin + kConfig.heads, heads_.end)};
  }
  [[nodiscard]] __forceinline__ int kv_head() const { return kv_head_; }
  [[nodiscard]] __forceinline__ int first_column() const { return first_column_; }
  [[nodiscard]] __forceinline__ bool has_first_row() const {
    return heads_.begin == 0 && tokens_before_ == 0 && first_column_ == 0;
  }

  [[nodiscard]] __forceinline__ Queries load_queries(const WorkTile& work) const {
    constexpr Element kStored = kVariant.q_element(kElement);
    const char* rows[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      rows[i] = arguments_.q.at(work.request.batch, head_of(i), row_of(work, i)) +
                bytes_of(kStored, Output::column(0));
    }
    Queries queries;
    queries.fill_pairs([&](int i, int j) {
      const int column =
          kConfig.keeps_fp8 != 0 ? fp8_column(j, 0) : Accumulator<16, kConfig.d_head>::column(j, 0);
      const bool is_used = i < kLaneRows && columns(problem_.dim).holds(column);
      const u32 pair =
          is_used ? ptx::load_bits<bytes_of(kStored, 2)>(rows[i] + bytes_of(kStored, column)) : 0U;
      return kStored == kElement ? pair : widen<kElement>(pair, 0, 1);
    });
    return queries;
  }

  __forceinline__ void write(const Result& result, const WorkTile& work,
                             const HeadScalars<kVariant>& scalars) const {
    const float sink = kVariant.sinks ? work.request.read(problem_.sinks) : 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (!exists(work, i)) continue;
      const auto row =
          RowResult::of<kVariant.sinks>(result.states[i], scalars->unit, sink, scalars.gain());
      char* const out = problem_.out.at(work.request.batch, head_of(i), row_of(work, i)) +
                        bytes_of(kElement, first_column_);
#pragma unroll
      for (int j = 0; j < Output::kLaneColumns; j += 2) {
        if (!columns(problem_.dim_v).holds(first_column_ + Output::column(j, 0))) continue;
        store_word(out + bytes_of(kElement, Output::column(j)),
                   ptx::pack<kElement>(result.values(i, j) * row.factor,
                                       result.values(i, j + 1) * row.factor));
      }
      if (first_column_ + Output::column(0) == 0 && problem_.lse.data != nullptr)
        ptx::store_global(problem_.lse.at(work.request.batch, head_of(i), row_of(work, i)),
                          row.lse);
      if (kVariant.max_scores && first_column_ + Output::column(0) == 0)
        ptx::store_global(problem_.max_scores.at(work.request.batch, head_of(i), row_of(work, i)),
                          row.max_score(scalars->unit));
    }
  }

  __forceinline__ void leave_in_slot(const Result& result, const WorkTile& work, int slot) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (!exists(work, i)) continue;
      result.store_row(i, arguments_.row_in(slot, tokens_before_ + token_of(i), head_of(i)),
                       problem_.dim_v, columns(problem_.dim_v), lane(), first_column_);
    }
  }

 private:
  [[nodiscard]] __forceinline__ int any_head_of(int i) const {
    return heads_.begin + Output::row(i) % kConfig.heads;
  }
  [[nodiscard]] __forceinline__ int row_of(const WorkTile& work, int i) const {
    return work.request.first_query_row() +
           min_of(first_token(work) + token_of(i), work.request.own_sequence.queries - 1);
  }
  [[nodiscard]] __forceinline__ bool exists(const WorkTile& work, int i) const {
    return first_token(work) + token_of(i) < work.request.own_sequence.queries &&
           any_head_of(i) < heads_.end;
  }

  const DecodeArguments& arguments_;
  const ForwardProblem& problem_;
  int kv_head_;
  int tokens_before_;  // those of the work tile's earlier warps
  int first_column_;
  Range heads_;  // from the warp's first to the end of its group
};

}  // namespace tileattn::device
