#pragma once

#include "core/problem.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/key_tile.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/products.hpp"
#include "cpu/simd/score_function.hpp"
#include "cpu/simd/score_panel.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/task_rows.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Query rows that attend together, one in each lane of a few vectors.
///
/// Queries, scores and outputs are all held transposed. So the softmax never crosses lanes, and
/// K and V are the left factors of both GEMMs.
class QueryPanel : public ScorePanel {
 public:
  /// The vectors of memory that a panel needs.
  static Index footprint(const Problem& problem) {
    return (round_up(problem.dim, kLanes) + round_up(problem.dim_v, kLanes)) * kBlockVectors;
  }

  /// Loads the rows from `first_row` on, with nothing seen yet.
  template <class Element>
  void start(const Operands<Element>& operands, Index first_row,
             const ScoreFunction& score_function, Floats* memory) {
    place(operands, first_row, score_function);
    queries_ = memory;
    output_ = memory + round_up(operands.dim(), kLanes) * width_;
    reset();
    operands.with_query_element([&]<class Query>(Query /*tag*/) {
      for (Index column = 0; column < width_; ++column) {
        load_queries<Query>(operands, column, score_function.scale().of_queries);
      }
    });
    Products::make_factor(queries_, operands.dim(), width_);
  }

  /// Forgets the keys that the rows have seen.
  void reset() {
    const Index vectors = round_up(task_->dim_v(), kLanes) * width_;
    for (Index i = 0; i < vectors; ++i) output_[i] = Floats{};
    for (Index column = 0; column < width_; ++column) {
      softmax_[column] = OnlineSoftmax(score_function_->scale());
    }
  }

  void attend(const KeyTile& tile) { attend_at_width<kBlockVectors>(tile); }

  /// Call after the last tile, if kRoundsProbabilities. The output becomes a weighted mean of the
  /// values again, so that their common part reaches it, and the backward's delta, unchanged.
  void correct_for_rounding() {
    for (Index column = 0, width = width_; column < width; ++column) {
      const Floats factor = softmax_[column].rounding_correction() * task_->kept_gain();
      for (Index i = 0, rows = task_->dim_v(); i < rows; ++i) output_[i * width + column] *= factor;
    }
  }

  /// Writes (2 + dim_v, rows) floats: the running maxima, the sums and the output.
  void store_state(float* state) const {
    for (Index column = 0; column < width_; ++column) {
      const auto put = [&](Index i, Floats values) {
        store(values, reinterpret_cast<Fp32*>(state) + i * rows_ + column * kLanes,
              lanes_used(column));
      };
      put(0, softmax_[column].running_max());
      put(1, softmax_[column].sum());
      for (Index i = 0; i < task_->dim_v(); ++i) put(2 + i, output_[i * width_ + column]);
    }
  }

  /// Takes in what store_state() wrote for the same rows and other keys.
  void merge_state(const float* state) {
    for (Index column = 0; column < width_; ++column) {
      const auto get = [&](Index i) {
        return load(reinterpret_cast<const Fp32*>(state) + i * rows_ + column * kLanes,
                    lanes_used(column));
      };
      const auto [own, other] = softmax_[column].merge(get(0), get(1));
      for (Index i = 0; i < task_->dim_v(); ++i) {
        Floats& output = output_[i * width_ + column];
        output = output * own + get(2 + i) * other;
      }
    }
  }

  template <class Element>
  void finish(const Operands<Element>& operands) {
    for (int row = 0; row < rows_; ++row) {
      operands.finalize(first_row_ + row, softmax_[row / kLanes], row % kLanes,
                        score_function_->scale());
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
    Products::score(tile.keys(), keys.skipped, keys.count, queries_, &scores[0], kWidth);
    transform(keys, &scores[0]);
    modify(tile, keys, &scores[0]);
    const Row<kWidth> rescale = exponentiate<kWidth>(keys.count, scores);  // Pᵀ = exp(Sᵀ - max)
    if (task_->drops()) drop(keys, &scores[0]);
    Products::accumulate_output(tile.values(), keys.skipped, keys.count, &scores[0], rescale,
                                output_);
  }

  template <int kWidth>
  Row<kWidth> exponentiate(int keys, Scores<kWidth>& scores) {
    Row<kWidth> tile_max;
    for (int column = 0; column < kWidth; ++column) tile_max[column] = scores[column];
    // Two keys at a time halve the chain of dependent maxima.
    for (int key = keys % 2; key < keys; key += 2) {
      for (int column = 0; column < kWidth; ++column) {
        const Floats* const pair = &scores[key * kWidth + column];
        tile_max[column] = max(max(pair[0], pair[kWidth]), tile_max[column]);
      }
    }

    Row<kWidth> rescale;
    for (int column = 0; column < kWidth; ++column) {
      rescale[column] = softmax_[column].update_max(tile_max[column]);
      Products::exponentiate(softmax_[column], &scores[column], keys, kWidth);
    }
    return rescale;
  }

  [[gnu::noinline]] void drop(TilePart keys, Floats* probabilities) const {
    Scores<kBlockVectors> gains;
    draw_gains(keys, &gains[0]);
    Products::drop(probabilities, &gains[0], keys.count, width_);
  }

  template <class Query>
  [[gnu::noinline]] void load_queries(const TaskRows& task, Index column, float factor) {
    const Index lanes = lanes_used(column);
    const Index first_row = first_row_ + column * kLanes;
    const Index next_row = first_row + kLanes;
    for (Index row = next_row; row < min(next_row + kLanes, task.rows()); ++row) {
      prefetch(task.query<Query>(row), 0, task.dim() * sizeof(Query));
    }
    Array<const Query*, kLanes> rows{};
    for (int lane = 0; lane < lanes; ++lane) rows[lane] = task.query<Query>(first_row + lane);

    for (Index first = 0; first < task.dim(); first += kLanes) {
      Square square;
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = lane < lanes ? load(rows[lane] + first, task.dim() - first) : Floats{};
      }
      square = transposed(square);
      for (int i = 0; i < kLanes; ++i) queries_[(first + i) * width_ + column] = square[i] * factor;
    }
  }

  template <class Element>
  [[gnu::noinline]] void store_output(const Operands<Element>& operands, Index column) const {
    const Index lanes = lanes_used(column);
    Array<typename Operands<Element>::Out, kLanes> rows{};
    for (int lane = 0; lane < lanes; ++lane) {
      rows[lane] = operands.out(first_row_ + column * kLanes + lane);
    }

    for (Index first = 0; first < operands.dim_v(); first += kLanes) {
      Square square;
      for (int i = 0; i < kLanes; ++i) {
        const Floats output = output_[(first + i) * width_ + column];
        square[i] = softmax_[column].normalized(output) * operands.value_scale();
      }
      square = transposed(square);
      for (int lane = 0; lane < lanes; ++lane) {
        rows[lane].write(square[lane], first, operands.dim_v() - first);
      }
    }
  }

  Array<OnlineSoftmax, kBlockVectors> softmax_;
  Floats* queries_ = nullptr;  // (dim, width_), as a right factor
  Floats* output_ = nullptr;   // (dim_v, width_), not yet normalized
};

}  // namespace tileattn::cpu::TILEATTN_ISA
