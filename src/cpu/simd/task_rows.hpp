#pragma once

#include "core/problem.hpp"
#include "cpu/schedule.hpp"
#include "cpu/score_block.hpp"
#include "cpu/sequences.hpp"
#include "cpu/simd/products.hpp"
#include "cpu/simd/score_function.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Where a task's rows are, and which keys each of them sees. Rows count from the task's first.
class TaskRows {
 public:
  TaskRows(const Problem& problem, const Task& task)
      : problem_(&problem),
        task_(task),
        group_(problem.heads / problem.kv_heads),
        value_scale_(scale_of(problem.v_scale)) {}

  [[nodiscard]] const Sequence& sequence() const { return task_.sequence; }
  [[nodiscard]] Index rows() const { return task_.rows; }
  [[nodiscard]] Index kv_head() const { return task_.kv_head; }
  [[nodiscard]] Index dim() const { return problem_->dim; }
  [[nodiscard]] Index dim_v() const { return problem_->dim_v; }

  // What e4m3 inputs leave to be multiplied into the products q·k, and into the output.
  [[nodiscard]] double product_scale() const {
    return static_cast<double>(scale_of(problem_->q_scale)) * scale_of(problem_->k_scale);
  }
  [[nodiscard]] float value_scale() const { return value_scale_; }

  /// Whether its rows go one by one, which sums in another order than a panel does.
  [[nodiscard]] bool has_single_queries() const {
    const Index queries = sequence().chosen != nullptr ? 1 : sequence().queries;
    return !problem_->batch_invariant && queries * group_ <= kMaxSingleQueries;
  }

  /// A panel's keys begin at a multiple of this within their tile. Batch invariance needs that of
  /// the chains of sums too.
  [[nodiscard]] int key_group() const {
    return problem_->batch_invariant ? kInvariantKeyGroup : kKeyGroup;
  }

  [[nodiscard]] Index tensor_row(Index row) const {
    return query_index(row) + task_.sequence.first_query;
  }
  [[nodiscard]] Index head(Index row) const {
    return task_.kv_head * group_ + (task_.first_row + row) % group_;
  }

  /// In elements, into a tensor that has a row for each query.
  template <class Void>
  [[nodiscard]] Index row_offset(const Rows<Void>& tensor, Index row) const {
    return offset(tensor, tensor_row(row), head(row));
  }

  /// In elements, into a tensor that has a row for each key.
  template <class Void>
  [[nodiscard]] Index key_offset(const Rows<Void>& tensor, Index key) const {
    return offset(tensor, task_.sequence.first_key + key, task_.kv_head);
  }

  template <class Query>
  [[nodiscard]] const Query* query(Index row) const {
    return static_cast<const Query*>(problem_->q.data) + row_offset(problem_->q, row);
  }

  /// Prefetches `width` elements of those `count` rows from `first` on that the task has.
  template <class Void>
  [[gnu::always_inline]] void prefetch_rows(const Rows<Void>& tensor, Index first, Index count,
                                            Index width) const {
    for (Index row = first; row < min(first + count, rows()); ++row) {
      prefetch_row(tensor.data, problem_->dtype, row_offset(tensor, row), width);
    }
  }

  /// The keys that its position lets the row see. Neither end falls from one row to the next.
  [[nodiscard]] Span seen_keys(Index row) const {
    const Sequence& sequence = task_.sequence;
    const Index here = position(row);
    return {.begin = clamp(here - sequence.lookback, sequence.keys.begin, sequence.keys.end),
            .end = clamp(here + sequence.lookahead + 1, sequence.keys.begin, sequence.keys.end)};
  }

  /// From the first key that any row sees to the last. Empty if there are no rows.
  [[nodiscard]] Span all_seen_keys() const {
    if (rows() == 0) return {.begin = sequence().keys.end, .end = sequence().keys.end};
    return {.begin = seen_keys(0).begin, .end = seen_keys(rows() - 1).end};
  }

  [[nodiscard]] RowTerms terms(Index row) const {
    return {.position = position(row),
            .slope = entry_of(problem_->alibi_slopes, row, 0),
            .bias_offset = offset(problem_->bias, row),
            .mask_offset = offset(problem_->mask, row),
            .chosen = sequence().chosen};
  }

  /// For a mask or score function. The rows may go on past the task's last.
  [[nodiscard]] ScoreBlock block(Span rows, Span keys) const {
    return {.batch = task_.sequence.batch,
            .q_offset = task_.sequence.q_offset,
            .first_head = task_.kv_head * group_,
            .heads = group_,
            .rows = {task_.first_row + rows.begin, task_.first_row + rows.end},
            .keys = keys};
  }

  /// Whether a bias of -inf hides a key. A score_mod may turn it into any number.
  [[nodiscard]] bool bias_hides_keys() const {
    return problem_->bias.data != nullptr && problem_->score_mod == nullptr;
  }

  [[nodiscard]] bool may_hide_keys() const { return problem_->mask || bias_hides_keys(); }

  /// Which of the `left` keys from `key` on the row sees, but for a mask_mod.
  [[nodiscard]] Ints visible_keys(Index row, Index key, Index left) const {
    const auto along_keys = [&](const Strided& operand) {
      return load_along_keys(operand, offset(operand, row), sequence().chosen, key, left);
    };
    const auto lane_of = [&](Index end) {
      return static_cast<int>(clamp(end - key, 0, min<Index>(left, kLanes)));
    };
    const Span seen = seen_keys(row);
    const Ints lanes = lane_numbers();
    Ints is_visible = (lanes >= lane_of(seen.begin)) & (lanes < lane_of(seen.end));
    if (problem_->mask) is_visible &= along_keys(problem_->mask) != 0;
    if (bias_hides_keys()) is_visible &= along_keys(problem_->bias) != -kInfinity;
    return is_visible;
  }

  /// -inf if there is none.
  [[nodiscard]] float sink(Index row) const { return entry_of(problem_->sinks, row, -kInfinity); }

  [[nodiscard]] bool drops() const { return problem_->seed != nullptr; }

  /// Dropout's factor for a probability that it keeps.
  [[nodiscard]] float kept_gain() const { return drops() ? kept_dropout_gain(*problem_) : 1; }

  /// Dropout's factors for the row's probabilities, along the keys and in whole vectors.
  void draw_gains(Index row, Index first_key, Index keys, Floats* gains) const {
    draw_dropout_gains(*problem_, task_.sequence.batch, head(row), query_index(row),
                       {.begin = first_key, .end = first_key + round_up(keys, kLanes)},
                       reinterpret_cast<float*>(gains));
  }

 protected:
  const Problem* problem_;

 private:
  [[nodiscard]] Index query_index(Index row) const { return (task_.first_row + row) / group_; }
  [[nodiscard]] Index position(Index row) const {
    return query_index(row) + task_.sequence.q_offset;
  }

  template <class Tensor>
  [[nodiscard]] Index offset(const Tensor& tensor, Index row, Index head) const {
    return task_.sequence.batch * tensor.batch_stride + row * tensor.row_stride +
           head * tensor.head_stride;
  }

  [[nodiscard]] Index offset(const Strided& tensor, Index row) const {
    return offset(tensor, query_index(row), head(row));
  }

  [[nodiscard]] float entry_of(const Strided& tensor, Index row, float if_absent) const {
    if (tensor.data == nullptr) return if_absent;
    return load_along_keys(tensor, offset(tensor, row), 0, 1)[0];
  }

  [[nodiscard]] float scale_of(const tileattn::Scale& scale) const {
    return read_scale(scale, task_.sequence.batch, task_.kv_head);
  }

  Task task_;
  Index group_;
  float value_scale_;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
