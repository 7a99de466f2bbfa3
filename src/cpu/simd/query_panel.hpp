#pragma once

#include "core/problem.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/key_tile.hpp"
#include "cpu/simd/modifiers.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/score_panel.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Query rows that attend together, one in each lane of a few vectors.
///
/// Queries, scores and outputs are all held transposed. So the softmax never crosses lanes, and
/// both GEMMs read K and V as scalars, in the layout they came in and at any head dim.
class QueryPanel : public ScorePanel {
 public:
  /// The vectors of memory that a panel needs.
  static Index footprint(const Problem& problem) {
    return (round_up(problem.dim, kLanes) + round_up(problem.dim_v, kLanes)) * kBlockVectors;
  }

  /// Loads the rows from `first_row` on, with nothing seen yet.
  template <class Element>
  void start(const Operands<Element>& operands, Index first_row, const ScoreModifiers& modifiers,
             Floats* memory) {
    place(operands, first_row, modifiers);
    queries_ = memory;
    output_ = memory + round_up(operands.dim(), kLanes) * width_;

    for (Index i = 0; i < round_up(operands.dim_v(), kLanes) * width_; ++i) output_[i] = Floats{};
    for (Index column = 0; column < width_; ++column) {
      softmax_[column] = OnlineSoftmax(modifiers.scale());
      load_queries(operands, column, modifiers.scale().of_queries);
    }
  }

  void attend(const KeyTile& tile) { attend_at_width<kBlockVectors>(tile); }

  template <class Element>
  void finish(const Operands<Element>& operands) {
    for (int row = 0; row < rows_; ++row) {
      operands.close(first_row_ + row, softmax_[row / kLanes], row % kLanes, modifiers_->scale());
    }
    for (Index column = 0; column < width_; ++column) store_output(operands, column);
  }

 private:
  template <int kWidth>
  using Row = Array<Floats, kWidth>;

  template <int kWidth>
  using Scores = Array<Floats, kTileKeys * kWidth>;

  template <int kWidth>
  void attend_at_width(const KeyTile& tile) {
    if constexpr (kWidth > 1) {
      if (width_ < kWidth) return attend_at_width<kWidth - 1>(tile);
    }
    const TilePart keys = part_seen(tile);
    if (keys.count == 0) return;

    Scores<kWidth> scores;
    score<kWidth>(tile.keys(), keys, scores);  // Sᵀ = K Qᵀ
    scale_and_cap(keys, &scores[0]);
    apply_terms(keys, &scores[0]);
    mask(keys, &scores[0]);
    const Row<kWidth> shrink = weigh<kWidth>(keys.count, scores);  // Pᵀ = exp(Sᵀ - max)
    if (task_->drops()) drop(keys, &scores[0]);
    accumulate<kWidth>(tile.values(), keys, scores, shrink);  // Oᵀ = shrink · Oᵀ + Vᵀ Pᵀ
  }

  template <int kWidth>
  void score(const PackedRows& k, TilePart keys, Scores<kWidth>& scores) const {
    gemm<kWidth>(k.matrix(keys.skipped), queries_, &scores[0], kWidth, keys.count, k.width(),
                 [](const Floats& /*unset*/, Index /*column*/) { return Floats{}; });
  }

  template <int kWidth>
  Row<kWidth> weigh(int keys, Scores<kWidth>& scores) {
    Row<kWidth> tile_max;
    for (int column = 0; column < kWidth; ++column) tile_max[column] = scores[column];
    for (int key = 1; key < keys; ++key) {
      for (int column = 0; column < kWidth; ++column) {
        tile_max[column] = max(scores[key * kWidth + column], tile_max[column]);
      }
    }

    Row<kWidth> shrink;
    for (int column = 0; column < kWidth; ++column) {
      OnlineSoftmax& softmax = softmax_[column];
      shrink[column] = softmax.raise_max(tile_max[column]);
      Floats tile_total{};
      for (int key = 0; key < keys; ++key) {
        Floats& score = scores[key * kWidth + column];
        score = softmax.weight(score);
        tile_total += score;
      }
      softmax.add(tile_total);
    }
    return shrink;
  }

  [[gnu::noinline]] void drop(TilePart keys, Floats* weights) const {
    Scores<kBlockVectors> gains;
    draw_gains(keys, &gains[0]);
    for (Index i = 0; i < keys.count * width_; ++i) weights[i] *= gains[i];
  }

  template <int kWidth>
  void accumulate(const PackedRows& v, TilePart keys, const Scores<kWidth>& weights,
                  const Row<kWidth>& shrink) {
    gemm<kWidth>(v.transposed_matrix(keys.skipped), &weights[0], output_, kWidth, v.width(),
                 keys.count, [&shrink](Floats old, Index column) { return old * shrink[column]; });
  }

  template <class Element>
  void load_queries(const Operands<Element>& operands, Index column, float factor) {
    const Index lanes = lanes_used(column);
    Array<const Element*, kLanes> rows{};
    for (int lane = 0; lane < lanes; ++lane) {
      rows[lane] = operands.query(first_row_ + column * kLanes + lane);
    }

    for (Index first = 0; first < operands.dim(); first += kLanes) {
      Square square;
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = lane < lanes ? load(rows[lane] + first, operands.dim() - first) : Floats{};
      }
      square = transposed(square);
      for (int i = 0; i < kLanes; ++i) queries_[(first + i) * width_ + column] = square[i] * factor;
    }
  }

  template <class Element>
  void store_output(const Operands<Element>& operands, Index column) const {
    const Index lanes = lanes_used(column);
    Array<typename Operands<Element>::Out, kLanes> rows{};
    for (int lane = 0; lane < lanes; ++lane) {
      rows[lane] = operands.out(first_row_ + column * kLanes + lane);
    }

    for (Index first = 0; first < operands.dim_v(); first += kLanes) {
      Square square;
      for (int i = 0; i < kLanes; ++i) {
        square[i] = softmax_[column].normalized(output_[(first + i) * width_ + column]);
      }
      square = transposed(square);
      for (int lane = 0; lane < lanes; ++lane) {
        rows[lane].write(square[lane], first, operands.dim_v() - first);
      }
    }
  }

  Array<OnlineSoftmax, kBlockVectors> softmax_;
  Floats* queries_ = nullptr;  // (dim, width_)
  Floats* output_ = nullptr;   // (dim_v, width_), not yet normalized
};

}  // namespace tileattn::cpu::TILEATTN_ISA
