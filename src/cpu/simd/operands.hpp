#pragma once

#include "core/problem.hpp"
#include "cpu/samples.hpp"
#include "cpu/schedule.hpp"
#include "cpu/simd/modifiers.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

template <class Element>
struct RowSource {
  const Element* first;
  Index stride;
};

/// Where a task's rows are, and which keys each of them sees. Rows count from the task's first.
template <class Element>
class Operands {
 public:
  Operands(const Problem& problem, const Task& task)
      : problem_(&problem), task_(task), group_(problem.heads / problem.kv_heads) {}

  [[nodiscard]] Index rows() const { return task_.rows; }
  [[nodiscard]] Index dim() const { return problem_->dim; }
  [[nodiscard]] Index dim_v() const { return problem_->dim_v; }

  [[nodiscard]] RowSource<Element> keys_from(Index j) const { return rows_from(problem_->k, j); }
  [[nodiscard]] RowSource<Element> values_from(Index j) const { return rows_from(problem_->v, j); }
  [[nodiscard]] const Element* query(Index row) const {
    return at<const Element>(problem_->q, tensor_row(row), head(row));
  }
  [[nodiscard]] Element* out(Index row) const {
    return at<Element>(problem_->out, tensor_row(row), head(row));
  }

  /// The keys that its position lets the row see. Neither end falls from one row to the next.
  [[nodiscard]] Span seen_keys(Index row) const {
    const Sample& sample = task_.sample;
    const Index here = position(row);
    return {.begin = clamp(here - sample.lookback, sample.keys.begin, sample.keys.end),
            .end = clamp(here + sample.lookahead + 1, sample.keys.begin, sample.keys.end)};
  }

  [[nodiscard]] RowTerms terms(Index row) const {
    return {.position = position(row),
            .slope = number(problem_->alibi_slopes, row, 0),
            .bias_offset = offset(problem_->bias, row),
            .mask_offset = offset(problem_->mask, row)};
  }

  /// Gives the row's sink to its lane of `softmax`, and writes its log-sum-exp.
  void close(Index row, OnlineSoftmax& softmax, int lane, const Scale& scale) const {
    const bool wants_lse = problem_->lse.data != nullptr;
    if (!wants_lse && problem_->sinks.data == nullptr) return;
    const float lse = softmax.close(lane, number(problem_->sinks, row, -kInfinity), scale);
    if (wants_lse) *at<float>(problem_->lse, tensor_row(row), head(row)) = lse;
  }

 private:
  [[nodiscard]] Index query_index(Index row) const { return (task_.first_row + row) / group_; }
  [[nodiscard]] Index position(Index row) const { return query_index(row) + task_.sample.q_offset; }
  [[nodiscard]] Index tensor_row(Index row) const {
    return query_index(row) + task_.sample.first_query;
  }
  [[nodiscard]] Index head(Index row) const {
    return task_.kv_head * group_ + (task_.first_row + row) % group_;
  }

  [[nodiscard]] RowSource<Element> rows_from(const Rows<const void>& tensor, Index j) const {
    return {.first = at<const Element>(tensor, task_.sample.first_key + j, task_.kv_head),
            .stride = tensor.row_stride};
  }

  template <class T, class Void>
  [[nodiscard]] T* at(const Rows<Void>& tensor, Index row, Index head) const {
    return static_cast<T*>(tensor.data) + offset(tensor, row, head);
  }

  template <class Tensor>
  [[nodiscard]] Index offset(const Tensor& tensor, Index row, Index head) const {
    return task_.sample.batch * tensor.batch_stride + row * tensor.row_stride +
           head * tensor.head_stride;
  }

  [[nodiscard]] Index offset(const Strided& tensor, Index row) const {
    return offset(tensor, query_index(row), head(row));
  }

  [[nodiscard]] float number(const Strided& tensor, Index row, float if_absent) const {
    if (tensor.data == nullptr) return if_absent;
    return load_along_keys(tensor, offset(tensor, row), 0, 1)[0];
  }

  const Problem* problem_;
  Task task_;
  Index group_;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
