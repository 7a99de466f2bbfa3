#pragma once

#include "cpu/sequences.hpp"
#include "cpu/simd/key_tile.hpp"
#include "cpu/simd/products.hpp"
#include "cpu/simd/score_function.hpp"
#include "cpu/simd/task_rows.hpp"
#include "cpu/simd/tile_mask.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Consecutive keys of a tile.
struct TilePart {
  Index first_key;
  int skipped;  ///< the tile's keys before it
  int count;
};

/// What the panels of both directions share: query rows, one in each lane of a few vectors, and the
/// steps from their products to their scores. Those are held transposed, as (keys, width_).
class ScorePanel {
 public:
  static constexpr int kRows = kPanelRows;

 protected:
  /// Takes the task's rows from `first_row` on.
  void place(const TaskRows& task, Index first_row, const ScoreFunction& score_function) {
    task_ = &task;
    score_function_ = &score_function;
    first_row_ = first_row;
    rows_ = min<Index>(task.rows() - first_row, kRows);
    width_ = divide_up(rows_, kLanes);
    for (Index row = 0; row < rows_; ++row) {
      seen_[row] = task.seen_keys(first_row + row);
      if (score_function.has_terms()) terms_[row] = task.terms(first_row + row);
    }
  }

  [[nodiscard]] Index lanes_used(Index column) const {
    return min<Index>(rows_ - column * kLanes, kLanes);
  }

  /// Only the keys that one of the rows sees, so that other panels have no say in the result. They
  /// start at a whole group.
  [[nodiscard]] TilePart part_seen(const KeyTile& tile) const {
    if (tile.mask().coverage(first_row_) == Coverage::none) return {};
    const int begin = tile.keys_before(seen_[0].begin);
    const int end = tile.keys_before(seen_[rows_ - 1].end);
    const int skipped = begin == end ? end : begin - begin % task_->key_group();
    return {.first_key = tile.first_key() + skipped, .skipped = skipped, .count = end - skipped};
  }

  void transform(TilePart keys, Floats* scores) const {
    if (!score_function_->has_transform()) return;
    const ScoreFunction score_function = *score_function_;  // a copy cannot alias the scores
    for (Index i = 0; i < keys.count * width_; ++i)
      scores[i] = score_function.transform(scores[i]).scores;
  }

  /// All the steps that follow transform().
  void modify(const KeyTile& tile, TilePart keys, Floats* scores) const {
    if (score_function_->score_mod() != nullptr) {
      apply_terms_and_score_mod(keys, scores);
    } else if (score_function_->has_terms()) {
      apply_terms(*score_function_, keys, scores);
    }
    if (tile.mask().coverage(first_row_) == Coverage::some)
      apply_mask_mod(tile.mask(), keys, scores);
    mask(keys, scores);
  }

  [[gnu::noinline]] void apply_terms_and_score_mod(TilePart keys, Floats* scores) const {
    apply_terms(score_function_->before_score_mod(), keys, scores);
    const ScoreBlock block = task_->block({first_row_, first_row_ + width_ * kLanes},
                                          {keys.first_key, keys.first_key + keys.count});
    score_function_->score_mod()->apply(block, reinterpret_cast<float*>(scores));
    apply_terms(score_function_->after_score_mod(), keys, scores);
  }

  [[gnu::noinline]] void apply_mask_mod(const TileMask& tile_mask, TilePart keys,
                                        Floats* scores) const {
    for (Index column = 0, width = width_; column < width; ++column) {
      const Index row = first_row_ + column * kLanes;
      for (int key = 0; key < keys.count; ++key) {
        Floats& score = scores[key * width + column];
        score = tile_mask.keeps_along_rows(row, keys.skipped + key) ? score : broadcast(-kInfinity);
      }
    }
  }

  /// Takes a copy of the function, which cannot alias the scores.
  [[gnu::noinline]] void apply_terms(ScoreFunction score_function, TilePart keys,
                                     Floats* scores) const {
    if (!score_function.has_terms()) return;

    // A bias and a mask run along the keys, so each square of scores is transposed to meet them.
    for (Index column = 0; column < width_; ++column) {
      for (int key = 0; key < keys.count; key += kLanes) {
        const int left = keys.count - key;
        Floats* const corner = scores + key * width_ + column;
        Square square;
        for (int i = 0; i < kLanes; ++i) square[i] = i < left ? corner[i * width_] : Floats{};
        square = transposed(square);
        for (int lane = 0; lane < lanes_used(column); ++lane) {
          const RowTerms& terms = terms_[column * kLanes + lane];
          square[lane] =
              score_function.apply_terms(square[lane], terms, keys.first_key + key, left);
        }
        square = transposed(square);
        for (int i = 0; i < kLanes; ++i) corner[i * width_] = square[i];
      }
    }
  }

  /// Puts -inf where a row cannot see.
  void mask(TilePart keys, Floats* scores) const {
    const auto keys_before = [&](Index key) {
      return static_cast<int>(clamp(key - keys.first_key, 0, keys.count));
    };
    // Between these two, every row sees every key.
    const int last_begin = keys_before(seen_[rows_ - 1].begin);
    const int first_end = keys_before(seen_[0].end);
    if (last_begin == 0 && first_end == keys.count) return;

    for (Index column = 0, width = width_; column < width; ++column) {
      Ints begin{};
      Ints end{};
      for (int lane = 0; lane < lanes_used(column); ++lane) {
        begin[lane] = keys_before(seen_[column * kLanes + lane].begin);
        end[lane] = keys_before(seen_[column * kLanes + lane].end);
      }
      for (int key = 0; key < last_begin; ++key) {
        Floats& score = scores[key * width + column];
        score = key >= begin ? score : broadcast(-kInfinity);
      }
      for (int key = first_end; key < keys.count; ++key) {
        Floats& score = scores[key * width + column];
        score = key < end ? score : broadcast(-kInfinity);
      }
    }
  }

  /// Dropout's factors, laid out like the scores.
  void draw_gains(TilePart keys, Floats* gains) const {
    for (Index column = 0; column < width_; ++column) {
      Array<Array<Floats, kTileKeys / kLanes>, kLanes> by_row{};
      for (int lane = 0; lane < lanes_used(column); ++lane) {
        task_->draw_gains(first_row_ + column * kLanes + lane, keys.first_key, keys.count,
                          &by_row[lane][0]);
      }
      for (int key = 0; key < keys.count; key += kLanes) {
        copy_transposed(&by_row[0][key / kLanes], kTileKeys / kLanes, gains + key * width_ + column,
                        width_);
      }
    }
  }

  Array<Span, kRows> seen_;
  Array<RowTerms, kRows> terms_;
  const TaskRows* task_ = nullptr;
  const ScoreFunction* score_function_ = nullptr;
  Index first_row_ = 0;
  Index rows_ = 0;
  Index width_ = 0;  // in vectors
};

}  // namespace tileattn::cpu::TILEATTN_ISA
