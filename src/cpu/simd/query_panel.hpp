#pragma once

#include "core/problem.hpp"
#include "cpu/samples.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/key_tile.hpp"
#include "cpu/simd/modifiers.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Query rows that attend together, one in each lane of a few vectors.
///
/// Queries, scores and outputs are all held transposed. So the softmax never crosses lanes, and
/// both GEMMs read K and V as scalars, in the layout they came in and at any head dim.
class QueryPanel {
 public:
  static constexpr int kRows = kBlockVectors * kLanes;

  /// The vectors of memory that a panel needs.
  static Index footprint(const Problem& problem) {
    return (round_up(problem.dim, kLanes) + round_up(problem.dim_v, kLanes)) * kBlockVectors;
  }

  /// Loads the rows from `first_row` on, with nothing seen yet.
  template <class Element>
  void start(const Operands<Element>& operands, Index first_row, const ScoreModifiers& modifiers,
             Floats* memory) {
    modifiers_ = &modifiers;
    first_row_ = first_row;
    rows_ = min<Index>(operands.rows() - first_row, kRows);
    width_ = divide_up(rows_, kLanes);
    queries_ = memory;
    output_ = memory + round_up(operands.dim(), kLanes) * width_;

    for (Index row = 0; row < rows_; ++row) {
      seen_[row] = operands.seen_keys(first_row + row);
      if (modifiers.has_terms()) terms_[row] = operands.terms(first_row + row);
    }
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
    // Only the keys that one of the rows sees, so that other panels have no say in the result.
    const int skipped = tile.keys_before(seen_[0].begin);
    const int keys = tile.keys_before(seen_[rows_ - 1].end) - skipped;
    if (keys == 0) return;
    const Index first_key = tile.first_key() + skipped;

    Scores<kWidth> scores;
    score<kWidth>(tile.keys(), skipped, keys, scores);  // Sᵀ = K Qᵀ
    modify(first_key, keys, &scores[0]);
    mask<kWidth>(first_key, keys, scores);                   // -inf where a row cannot see
    const Row<kWidth> shrink = weigh<kWidth>(keys, scores);  // Pᵀ = exp(Sᵀ - max)
    accumulate<kWidth>(tile.values(), skipped, keys, scores, shrink);  // Oᵀ = shrink · Oᵀ + Vᵀ Pᵀ
  }

  template <int kWidth>
  void score(const PackedRows& k, int skipped, int keys, Scores<kWidth>& scores) const {
    const ScalarMatrix by_key{
        .data = k.scalars(skipped), .row_stride = k.scalars_per_row(), .column_stride = 1};
    gemm<kWidth>(by_key, queries_, &scores[0], keys, k.width(),
                 [](const Floats& /*unset*/, Index /*column*/) { return Floats{}; });
  }

  void modify(Index first_key, int keys, Floats* scores) const {
    const ScoreModifiers modifiers = *modifiers_;  // a copy cannot alias the scores
    if (modifiers.scales_early()) {
      for (Index i = 0; i < keys * width_; ++i) scores[i] = modifiers.scale_and_cap(scores[i]);
    }
    if (!modifiers.has_terms()) return;

    // A bias and a mask run along the keys, so each square of scores is turned to meet them.
    for (Index column = 0; column < width_; ++column) {
      for (int key = 0; key < keys; key += kLanes) {
        const int left = keys - key;
        Floats* const corner = scores + key * width_ + column;
        Square square;
        for (int i = 0; i < kLanes; ++i) square[i] = i < left ? corner[i * width_] : Floats{};
        square = transposed(square);
        for (int lane = 0; lane < lanes_used(column); ++lane) {
          const RowTerms& terms = terms_[column * kLanes + lane];
          square[lane] = modifiers.apply_terms(square[lane], terms, first_key + key, left);
        }
        square = transposed(square);
        for (int i = 0; i < kLanes; ++i) corner[i * width_] = square[i];
      }
    }
  }

  template <int kWidth>
  void mask(Index first_key, int keys, Scores<kWidth>& scores) const {
    const auto keys_before = [&](Index key) {
      return static_cast<int>(clamp(key - first_key, 0, keys));
    };
    // Between these two, every row sees every key.
    const int last_begin = keys_before(seen_[rows_ - 1].begin);
    const int first_end = keys_before(seen_[0].end);
    if (last_begin == 0 && first_end == keys) return;

    for (int column = 0; column < kWidth; ++column) {
      Ints begin{};
      Ints end{};
      for (int lane = 0; lane < lanes_used(column); ++lane) {
        begin[lane] = keys_before(seen_[column * kLanes + lane].begin);
        end[lane] = keys_before(seen_[column * kLanes + lane].end);
      }
      for (int key = 0; key < last_begin; ++key) {
        Floats& score = scores[key * kWidth + column];
        score = key >= begin ? score : broadcast(-kInfinity);
      }
      for (int key = first_end; key < keys; ++key) {
        Floats& score = scores[key * kWidth + column];
        score = key < end ? score : broadcast(-kInfinity);
      }
    }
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

  template <int kWidth>
  void accumulate(const PackedRows& v, int skipped, int keys, const Scores<kWidth>& weights,
                  const Row<kWidth>& shrink) {
    const ScalarMatrix by_dim{
        .data = v.scalars(skipped), .row_stride = 1, .column_stride = v.scalars_per_row()};
    gemm<kWidth>(by_dim, &weights[0], output_, v.width(), keys,
                 [&shrink](Floats old, Index column) { return old * shrink[column]; });
  }

  [[nodiscard]] Index lanes_used(Index column) const {
    return min<Index>(rows_ - column * kLanes, kLanes);
  }

  template <class Element>
  void load_queries(const Operands<Element>& operands, Index column, float factor) {
    const Index lanes = lanes_used(column);
    Array<const Element*, kLanes> rows{};
    for (int lane = 0; lane < lanes; ++lane)
      rows[lane] = operands.query(first_row_ + column * kLanes + lane);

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
    Array<Element*, kLanes> rows{};
    for (int lane = 0; lane < lanes; ++lane)
      rows[lane] = operands.out(first_row_ + column * kLanes + lane);

    for (Index first = 0; first < operands.dim_v(); first += kLanes) {
      Square square;
      for (int i = 0; i < kLanes; ++i) {
        square[i] = softmax_[column].normalized(output_[(first + i) * width_ + column]);
      }
      square = transposed(square);
      for (int lane = 0; lane < lanes; ++lane)
        store(square[lane], rows[lane] + first, operands.dim_v() - first);
    }
  }

  Array<OnlineSoftmax, kBlockVectors> softmax_;
  Array<Span, kRows> seen_;
  Array<RowTerms, kRows> terms_;
  const ScoreModifiers* modifiers_ = nullptr;
  Floats* queries_ = nullptr;  // (dim, width_)
  Floats* output_ = nullptr;   // (dim_v, width_), not yet normalized
  Index first_row_ = 0;
  Index rows_ = 0;
  Index width_ = 0;  // in vectors
};

}  // namespace tileattn::cpu::TILEATTN_ISA
