#pragma once

#include "core/problem.hpp"
#include "cpu/sequences.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/score_function.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/task_rows.hpp"
#include "cpu/simd/tile_mask.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Stands in for QueryPanel when there are too few rows to fill its lanes, as in decoding.
/// Here the lanes run along the head dim in the products, and along the keys in the softmax.
class SingleQuery {
 public:
  static constexpr int kRows = 1;

  using Scores = Array<Floats, kTileKeys / kLanes>;

  static Index footprint(const Problem& problem) {
    return divide_up(problem.dim, kLanes) + divide_up(problem.dim_v, kLanes);
  }

  template <class Element>
  void start(const Operands<Element>& operands, Index row, const ScoreFunction& score_function,
             Floats* memory) {
    task_ = &operands;
    score_function_ = &score_function;
    row_ = row;
    seen_ = operands.seen_keys(row);
    if (score_function.has_terms()) terms_ = operands.terms(row);
    query_ = memory;
    output_ = memory + divide_up(operands.dim(), kLanes);

    const float factor = score_function.scale().of_queries;
    operands.with_query_element([&]<class Query>(Query /*tag*/) {
      const Query* query = task_->query<Query>(row);
      for (Index i = 0; i < operands.dim(); i += kLanes) {
        query_[i / kLanes] = load(query + i, operands.dim() - i) * factor;
      }
    });
    reset();
  }

  /// Forgets the keys that the row has seen.
  void reset() {
    softmax_ = OnlineSoftmax(score_function_->scale());
    for (Index i = 0; i < task_->dim_v(); i += kLanes) output_[i / kLanes] = Floats{};
  }

  /// The tile's rows must be PackedRows.
  template <class Tile>
  void attend(const Tile& tile) {
    const int hidden = tile.keys_before(seen_.begin);
    const int keys = tile.keys_before(seen_.end);
    const Coverage coverage = tile.mask().coverage(row_);
    if (keys == hidden || coverage == Coverage::none) return;

    Scores scores;
    score(query_, tile.keys(), keys, scores);  // s = K q
    modify(tile.first_key(), keys, scores);
    if (coverage == Coverage::some) apply_mask_mod(tile.mask(), keys, scores);
    mask(hidden, keys, scores);
    const Floats rescale = exponentiate(keys, scores);  // p = exp(s - max), in place
    if (task_->drops()) drop(tile.first_key(), keys, scores);
    accumulate(tile.values(), keys, scores, rescale);  // o = rescale · o + Vᵀ p
  }

  /// Writes 2 + dim_v floats: the running max, the sum and the output.
  void store_state(float* state) const {
    state[0] = softmax_.running_max()[0];
    state[1] = sum_of_lanes(softmax_.sum());
    for (Index i = 0; i < task_->dim_v(); i += kLanes) {
      store(output_[i / kLanes], reinterpret_cast<Fp32*>(state + 2) + i, task_->dim_v() - i);
    }
  }

  /// Takes in what store_state() wrote for the same row and other keys.
  void merge_state(const float* state) {
    // The sum goes into one lane, because finish() adds up the lanes.
    const auto [own, other] = softmax_.merge(broadcast(state[0]), Floats{state[1]});
    for (Index i = 0; i < task_->dim_v(); i += kLanes) {
      const Floats part = load(reinterpret_cast<const Fp32*>(state + 2) + i, task_->dim_v() - i);
      output_[i / kLanes] = output_[i / kLanes] * own + part * other;
    }
  }

  template <class Element>
  void finish(const Operands<Element>& operands) {
    softmax_.join_lanes();
    operands.finalize(row_, softmax_, 0, score_function_->scale());
    softmax_.copy_first_lane();
    const auto out = operands.out(row_);
    for (Index i = 0; i < operands.dim_v(); i += kLanes) {
      const Floats output = softmax_.normalized(output_[i / kLanes]) * operands.value_scale();
      out.write(output, i, operands.dim_v() - i);
    }
  }

  static void score(const Floats* query, const PackedRows& k, int keys, Scores& scores) {
    for (int first = 0; first < keys; first += kLanes) {
      Square products{};
      for (Index i = 0; i < divide_up(k.width(), kLanes); ++i) {
#pragma GCC unroll 16
        for (int key = 0; key < kLanes; ++key) {
          products[key] += query[i] * k.vectors(first + key)[i];
        }
      }
      products = transposed(products);
      Floats dots{};
      for (int i = 0; i < kLanes; ++i) dots += products[i];
      scores[first / kLanes] = dots;
    }
  }

 private:
  void modify(Index first_key, int keys, Scores& scores) const {
    if (!score_function_->has_transform() && !score_function_->has_terms()) return;
    if (score_function_->score_mod() != nullptr)
      return modify_with_score_mod(first_key, keys, scores);
    for (int key = 0; key < keys; key += kLanes) {
      Floats& part = scores[key / kLanes];
      part = score_function_->apply_terms(score_function_->transform(part).scores, terms_,
                                          first_key + key, keys - key);
    }
  }

  [[gnu::noinline]] void modify_with_score_mod(Index first_key, int keys, Scores& scores) const {
    const auto apply_terms = [&](const ScoreFunction& terms) {
      for (int key = 0; key < keys; key += kLanes) {
        Floats& part = scores[key / kLanes];
        part = terms.apply_terms(part, terms_, first_key + key, keys - key);
      }
    };
    for (Index i = 0; i < divide_up(keys, kLanes); ++i)
      scores[i] = score_function_->transform(scores[i]).scores;
    apply_terms(score_function_->before_score_mod());
    score_function_->score_mod()->apply(
        task_->block({row_, row_ + 1}, {first_key, first_key + keys}),
        reinterpret_cast<float*>(&scores[0]));
    apply_terms(score_function_->after_score_mod());
  }

  void apply_mask_mod(const TileMask& tile_mask, int keys, Scores& scores) const {
    for (int key = 0; key < keys; key += kLanes) {
      Floats& part = scores[key / kLanes];
      part = tile_mask.keeps_along_keys(row_, key) ? part : broadcast(-kInfinity);
    }
  }

  /// Gives -inf to the first `hidden` keys, and to the lanes past `keys`.
  static void mask(int hidden, int keys, Scores& scores) {
    for (int first = 0; first < keys; first += kLanes) {
      const Ints key = first + lane_numbers();
      Floats& part = scores[first / kLanes];
      part = ((key >= hidden) & (key < keys)) ? part : broadcast(-kInfinity);
    }
  }

  Floats exponentiate(int keys, Scores& scores) {
    const Index vectors = divide_up(keys, kLanes);
    Floats tile_max = broadcast(-kInfinity);
    for (Index i = 0; i < vectors; ++i) tile_max = max(scores[i], tile_max);
    const Floats rescale = softmax_.update_max(broadcast(max_of_lanes(tile_max)));

    Floats tile_sum{};
    for (Index i = 0; i < vectors; ++i) {
      scores[i] = softmax_.probability(scores[i]);
      tile_sum += scores[i];
    }
    softmax_.add(tile_sum);
    return rescale;
  }

  [[gnu::noinline]] void drop(Index first_key, int keys, Scores& probabilities) const {
    Scores gains;
    task_->draw_gains(row_, first_key, keys, &gains[0]);
    for (Index i = 0; i < divide_up(keys, kLanes); ++i) probabilities[i] *= gains[i];
  }

  void accumulate(const PackedRows& v, int keys, const Scores& probabilities, Floats rescale) {
    for (Index i = 0; i < divide_up(v.width(), kLanes); ++i) {
      Floats sum{};
      for (int first = 0; first < keys; first += kLanes) {
        Floats part{};  // short chains of sums overlap in the pipeline
#pragma GCC unroll 16
        for (int key = 0; key < kLanes; ++key) {
          part += probabilities[first / kLanes][key] * v.vectors(first + key)[i];
        }
        sum += part;
      }
      output_[i] = output_[i] * rescale + sum;
    }
  }

  OnlineSoftmax softmax_;
  Floats* query_ = nullptr;
  Floats* output_ = nullptr;  // not yet normalized
  Index row_ = 0;
  Span seen_{};
  RowTerms terms_{};
  const TaskRows* task_ = nullptr;
  const ScoreFunction* score_function_ = nullptr;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
