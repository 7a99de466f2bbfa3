#pragma once

#include "core/problem.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/key_tile.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/products.hpp"
#include "cpu/simd/score_function.hpp"
#include "cpu/simd/score_panel.hpp"
#include "cpu/simd/single_query.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/task_rows.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// What the panels of a task fill in, each for its own rows, for the sums over all rows.
struct TaskMatrices {
  TaskMatrices(const BackwardProblem& problem, Index max_rows, Index max_keys)
      : queries(max_rows, problem.dim),
        outs(max_rows, problem.dim_v),
        d_outs(max_rows, problem.dim_v),
        query_factor(queries, max_rows),
        d_out_factor(d_outs, max_rows),
        probabilities(max_keys, max_rows),
        d_products(max_keys, max_rows),
        d_scores(problem.d_bias.data != nullptr ? max_keys : 0, max_rows),
        staging(kLanes, problem.dim) {}

  PackedRows queries, outs, d_outs;
  RowFactor query_factor, d_out_factor;

  // (keys of the tile, rows of the task)
  KeysByRows probabilities;  ///< after dropout
  KeysByRows d_products;     ///< less the factor of the scale
  PackedRows d_scores;       ///< only for the bias's gradient

  PackedRows staging;  ///< scratch for one vector's rows of q or d_q
};

/// The backward's counterpart of QueryPanel, in the same transposed layout.
class GradientPanel : public ScorePanel {
 public:
  /// The vectors of memory that a panel needs.
  static Index footprint(const Problem& problem) {
    return (2 * round_up(problem.dim, kLanes) + round_up(problem.dim_v, kLanes)) * kBlockVectors;
  }

  void start(const BackwardProblem& problem, const TaskRows& task, Index first_row,
             const ScoreFunction& score_function, TaskMatrices& matrices, Floats* memory) {
    place(task, first_row, score_function);
    problem_ = &problem;
    matrices_ = &matrices;
    const Index query_vectors = round_up(problem.dim, kLanes) * width_;
    queries_ = memory;
    d_queries_ = memory + query_vectors;
    d_outs_ = memory + 2 * query_vectors;

    for (Index column = 0; column < width_; ++column) load_column(column);
    for (Index i = 0; i < query_vectors; ++i) {
      queries_[i] *= score_function.scale().of_queries;
      d_queries_[i] = Floats{};
    }
    Products::make_factor(queries_, problem.dim, width_);
    Products::make_factor(d_outs_, problem.dim_v, width_);
  }

  /// The row's term of its sink's gradient.
  [[nodiscard]] float d_sink(Index row) const {
    const float probability = of_sink_[row / kLanes][row % kLanes];
    return probability == 0 ? 0 : -probability * delta_[row / kLanes][row % kLanes];
  }

  /// Adds the tile's terms to the rows' d_q, and fills in their columns of the task's matrices.
  /// Returns whether any of the rows sees the tile.
  bool attend(const KeyTile& tile, const Products& products) {
    const TilePart keys = part_seen(tile);
    const auto store = [&](auto& matrix, const Scores& values) {
      matrix.store_columns(first_row_, width_, {keys.skipped, keys.skipped + keys.count},
                           round_up(tile.size(), kBlockRows), &values[0]);
    };
    Scores probabilities;
    Scores gradients;
    Scores slopes;
    Scores gains;
    if (keys.count > 0) {
      score(tile.keys(), keys, probabilities);  // Sᵀ = K Qᵀ
      transform_with_slopes(keys, probabilities, slopes);
      modify(tile, keys, &probabilities[0]);
      recompute_probabilities(keys, probabilities);  // Pᵀ = softmax(Sᵀ), in place

      // dPᵀ = V dOᵀ
      products.multiply(tile.values(), keys.skipped, keys.count, d_outs_, &gradients[0], width_);
      if (task_->drops()) draw_gains(keys, &gains[0]);
      differentiate(tile.values(), keys, probabilities, gains, gradients);  // dSᵀ, in place
      if (ScoreMod* score_mod = score_function_->score_mod())
        score_mod->pass_back(reinterpret_cast<float*>(&gradients[0]));
    }

    if (problem_->d_bias.data != nullptr) store(matrices_->d_scores, gradients);
    if (score_function_->has_slopes()) scale_nonzero(keys, slopes, gradients);
    if (task_->drops()) scale_nonzero(keys, gains, probabilities);
    store(matrices_->probabilities, probabilities);
    store(matrices_->d_products, gradients);
    if (keys.count == 0) return false;

    // dQᵀ += Kᵀ dSᵀ
    Products::make_factor(&gradients[0], keys.count, width_);
    products.accumulate(tile.keys(), keys.skipped, keys.count, &gradients[0], d_queries_, width_);
    return true;
  }

  /// Writes the rows' d_q.
  void finish() const {
    const BackwardProblem& problem = *problem_;
    PackedRows& staging = matrices_->staging;
    for (Index column = 0; column < width_; ++column) {
      task_->prefetch_rows(problem.d_q, first_row_ + column * kLanes, kLanes, problem.dim);
      for (Index i = 0; i < problem.dim; i += kLanes) {
        copy_transposed(d_queries_ + i * width_ + column, width_, staging.vectors(0) + i / kLanes,
                        staging.pitch());
      }
      for (Index lane = 0; lane < lanes_used(column); ++lane) {
        const Index row = column * kLanes + lane;
        const Index offset = task_->row_offset(problem.d_q, first_row_ + row);
        if (is_fully_masked(row)) {
          zero_row(problem.dim, problem.d_q.data, problem.dtype, offset);
        } else {
          store_row(staging.scalars(lane), score_function_->gradient_scale(), problem.dim,
                    problem.d_q.data, problem.dtype, offset);
        }
      }
    }
  }

 private:
  using Scores = Array<Floats, kTileKeys * kBlockVectors>;

  [[nodiscard]] float read_lse(Index row) const {
    return problem_->lse.data[task_->row_offset(problem_->lse, first_row_ + row)];
  }

  [[nodiscard]] float read_d_lse(Index row) const {
    const auto& d_lse = problem_->d_lse;
    return d_lse.data != nullptr ? d_lse.data[task_->row_offset(d_lse, first_row_ + row)] : 0;
  }

  /// Whether the row attends to no key.
  [[nodiscard]] bool is_fully_masked(Index row) const {
    return seen_[row].begin == seen_[row].end || read_lse(row) == -kInfinity;
  }

  void load_column(Index column) {
    const BackwardProblem& problem = *problem_;
    const Index first = first_row_ + column * kLanes;
    const bool has_rows = !task_->sequence().is_padding;
    const Index lanes = has_rows ? lanes_used(column) : 0;
    load_rows(problem.q, first, lanes, problem.dim, matrices_->queries, first);
    load_rows(problem.d_out, first, lanes, problem.dim_v, matrices_->d_outs, first);
    load_rows(problem.out, first, lanes, problem.dim_v, matrices_->outs, first);
    transpose(matrices_->queries, first, queries_ + column);
    transpose(matrices_->d_outs, first, d_outs_ + column);

    delta_[column] = max_[column] = factor_[column] = of_sink_[column] = Floats{};
    for (Index lane = 0; lane < lanes_used(column); ++lane) {
      const Index row = column * kLanes + lane;
      if (has_rows) prefetch_inputs(first + lane + kLanes);
      load_softmax(row);
      const Floats* const out = matrices_->outs.vectors(first + lane);
      delta_[column][lane] =
          dot_with_d_out(row, [out](Index i) { return out[i]; }) - read_d_lse(row);
      if (is_fully_masked(row)) {
        // A probability of 0 would not keep a NaN in them from the keys.
        matrices_->queries.clear(first + lane, 1);
        matrices_->d_outs.clear(first + lane, 1);
      }
    }
  }

  /// For one of the task's rows, if it has that many.
  [[gnu::always_inline]] void prefetch_inputs(Index row) const {
    if (row >= task_->rows()) return;
    const BackwardProblem& problem = *problem_;
    const auto fetch = [&](const auto& tensor, Index width) __attribute__((always_inline)) {
      prefetch_row<const void>(tensor.data, problem.dtype, task_->row_offset(tensor, row), width);
    };
    fetch(problem.q, problem.dim);
    fetch(problem.d_out, problem.dim_v);
    fetch(problem.out, problem.dim_v);
    if (const auto& residuals = problem.residuals; residuals.row_stride != 0) {
      prefetch<const void>(residuals.data, task_->row_offset(residuals, row), problem.dim_v);
    }
  }

  /// Reads what the forward saved of a row, whose rounded output is loaded.
  void load_softmax(Index row) {
    const BackwardProblem& problem = *problem_;
    const float lse = read_lse(row);
    if (lse == -kInfinity) return;
    const Index in_task = first_row_ + row;
    const device::RowSum keys = problem.row_sums.data[task_->row_offset(problem.row_sums, in_task)];
    const SinkSplit split(keys, task_->sink(in_task), score_function_->scale());

    // After a merge the call's own keys have only a fraction of the probability, and its residuals
    // are not the output's.
    const bool is_merged =
        __builtin_fabs(split.lse - lse) > device::kLseRounding * (2 + __builtin_fabs(lse));
    const double fraction = is_merged ? __builtin_exp(split.lse - lse) : 1;
    const Index column = row / kLanes;
    const Index lane = row % kLanes;
    max_[column][lane] = keys.max;
    of_sink_[column][lane] = static_cast<float>(fraction * split.of_sink);
    if (keys.sum != 0) {
      factor_[column][lane] = static_cast<float>(fraction * split.of_keys / keys.sum);
    }
    if (is_merged || problem.dtype == DType::fp32) return;

    const std::uint8_t* residuals =
        problem.residuals.data + task_->row_offset(problem.residuals, in_task);
    Floats* out = matrices_->outs.vectors(in_task);
    for (Index i = 0; i < problem.dim_v; i += kLanes, ++out) {
      *out = problem.dtype == DType::bf16 ? unrounded<Bf16>(*out, residuals + i)
                                          : unrounded<Fp16>(*out, residuals + i);
    }
  }

  /// Fills kLanes rows of `to` with `count` of the task's, from `first` on, and then with zeros.
  template <class Void>
  void load_rows(const Rows<Void>& tensor, Index first, Index count, Index width, PackedRows& to,
                 Index first_to) const {
    for (Index i = 0; i < count; ++i) {
      load_row(tensor.data, problem_->dtype, task_->row_offset(tensor, first + i), width,
               to.vectors(first_to + i));
    }
    to.clear(first_to + count, kLanes - count);
  }

  void transpose(const PackedRows& rows, Index first, Floats* column) const {
    for (Index i = 0; i < rows.width(); i += kLanes) {
      copy_transposed(rows.vectors(first) + i / kLanes, rows.pitch(), column + i * width_, width_);
    }
  }

  /// Sums in double, since an error of delta would reach every key of its row alike.
  template <class VectorAt>
  [[nodiscard]] float dot_with_d_out(Index row, VectorAt vector_at) const {
    const Floats* const d_out = matrices_->d_outs.vectors(first_row_ + row);
    Doubles sums{};
    for (Index i = 0; i < divide_up(problem_->dim_v, kLanes); ++i) {
      sums += __builtin_convertvector(d_out[i], Doubles) *
              __builtin_convertvector(vector_at(i), Doubles);
    }
    return static_cast<float>(sum_of_lanes(sums));
  }

  /// Sums each product as the forward did: at a huge logit, its last bit decides the probability.
  template <class Keys>
  void score(const Keys& k, TilePart keys, Scores& scores) const {
    if constexpr (kMaxSingleQueries > 0) {
      if (task_->has_single_queries()) return score_row_by_row(k, keys, scores);
    }
    Products::score(k, keys.skipped, keys.count, queries_, &scores[0], width_);
  }

  void score_row_by_row(const PackedRows& k, TilePart keys, Scores& scores) const {
    for (int key = 0; key < keys.count; ++key) scores[key] = Floats{};
    Floats* const query = matrices_->staging.vectors(0);
    for (Index row = 0; row < rows_; ++row) {
      for (Index i = 0; i < divide_up(k.width(), kLanes); ++i) {
        query[i] = matrices_->queries.vectors(row)[i] * score_function_->scale().of_queries;
      }
      SingleQuery::Scores products;
      SingleQuery::score(query, k, keys.skipped + keys.count, products);
      for (int key = 0; key < keys.count; ++key) {
        const int place = keys.skipped + key;
        scores[key][row] = products[place / kLanes][place % kLanes];
      }
    }
  }

  /// Leaves `slopes` unset if they are all 1.
  void transform_with_slopes(TilePart keys, Scores& scores, Scores& slopes) const {
    if (!score_function_->has_slopes()) return transform(keys, &scores[0]);
    const ScoreFunction score_function = *score_function_;  // a copy cannot alias the scores
    for (Index i = 0; i < keys.count * width_; ++i) {
      const Transformed transformed = score_function.transform(scores[i]);
      scores[i] = transformed.scores;
      slopes[i] = transformed.slopes;
    }
  }

  void recompute_probabilities(TilePart keys, Scores& scores) const {
    const float to_exponent = score_function_->scale().to_exponent();
    for (Index column = 0, width = width_; column < width; ++column) {
      const Floats max = max_[column];
      const Floats factor = factor_[column];
      for (Index key = 0; key < keys.count; ++key) {
        Floats& score = scores[key * width + column];
        const Floats exponent = (score - max) * to_exponent;
        const Floats p = exp2(exponent > 0 ? Floats{} : exponent) * factor;
        score = ((factor == 0) | (p < 0x1p-96F)) ? Floats{} : p;
      }
    }
  }

  /// A key is dominant above this probability, so at most seven of a row are. In 16 bits the
  /// rounding of `out` hides what they would gain, unless `out` is simply one key's value.
  [[nodiscard]] float dominant_probability() const {
    return problem_->dtype == DType::fp32 ? 0.125F : 0.9F;
  }

  /// Replaces dP with dS = P (gain · dP - delta). A dominant key pulls `out` toward its value, so
  /// those two nearly cancel and their roundings remain. For such a key the subtraction comes
  /// before the sum.
  void differentiate(const TileRows& v, TilePart keys, const Scores& probabilities,
                     const Scores& gains, Scores& gradients) const {
    const bool drops = task_->drops();
    const float threshold = dominant_probability();
    for (Index column = 0, width = width_; column < width; ++column) {
      const Floats delta = delta_[column];
      Words largest{};  // as bits, whose maximum has a shorter latency
      for (Index key = 0; key < keys.count; ++key) {
        const Index here = key * width + column;
        const Floats p = probabilities[here];
        const Floats d_p = drops ? gradients[here] * gains[here] : gradients[here];
        gradients[here] = p == 0 ? Floats{} : p * (d_p - delta);
        largest = max(bit_cast<Words>(p), largest);
      }
      for (Index lane = 0; lane < lanes_used(column); ++lane) {
        if (largest[lane] <= bit_cast<std::uint32_t>(threshold)) continue;
        for (Index key = 0; key < keys.count; ++key) {
          const Index here = key * width + column;
          if (const float p = probabilities[here][lane]; p > threshold) {
            gradients[here][lane] =
                p * precise_difference(column * kLanes + lane, v, keys.skipped + key,
                                       drops ? gains[here][lane] : 1);
          }
        }
      }
    }
  }

  /// gain · dP - delta for one row and key, as d_out · (gain · value - out) + d_lse.
  [[nodiscard]] float precise_difference(Index row, const TileRows& v, Index key,
                                         float gain) const {
    const Floats* const out = matrices_->outs.vectors(first_row_ + row);
    return dot_with_d_out(row, [&](Index i) { return gain * v.vector(key, i) - out[i]; }) +
           read_d_lse(row);
  }

  /// A zero stays, because the slope of a hidden score may be NaN.
  void scale_nonzero(TilePart keys, const Scores& factors, Scores& values) const {
    for (Index i = 0, count = keys.count * width_; i < count; ++i) {
      values[i] = values[i] == 0 ? Floats{} : values[i] * factors[i];
    }
  }

  // P = factor · exp(score - max)
  Array<Floats, kBlockVectors> max_;
  Array<Floats, kBlockVectors> factor_;
  Array<Floats, kBlockVectors> of_sink_;
  Array<Floats, kBlockVectors> delta_;  // sum(d_out · out) - d_lse
  const BackwardProblem* problem_ = nullptr;
  TaskMatrices* matrices_ = nullptr;
  Floats* queries_ = nullptr;    // (dim, width_), as a right factor
  Floats* d_queries_ = nullptr;  // (dim, width_), less the factor of the scale
  Floats* d_outs_ = nullptr;     // (dim_v, width_), as a right factor
};

}  // namespace tileattn::cpu::TILEATTN_ISA
