#pragma once

#include "core/problem.hpp"
#include "cpu/samples.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/task_rows.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// A task's rows in the forward's tensors.
template <class Element>
class Operands : public TaskRows {
 public:
  using TaskRows::TaskRows;

  [[nodiscard]] KeyRun run_from(Index key) const {
    return key_run(problem_->cache, sample().batch, sample().first_key + key);
  }
  [[nodiscard]] RowSource<Element> keys_of(const KeyRun& run) const {
    return rows_of(problem_->k, run);
  }
  [[nodiscard]] RowSource<Element> values_of(const KeyRun& run) const {
    return rows_of(problem_->v, run);
  }
  [[nodiscard]] const Element* query(Index row) const {
    return static_cast<const Element*>(problem_->q.data) + row_offset(problem_->q, row);
  }
  [[nodiscard]] Element* out(Index row) const {
    return static_cast<Element*>(problem_->out.data) + row_offset(problem_->out, row);
  }

  /// Gives the row's sink to its lane of `softmax`, and writes its log-sum-exp.
  void close(Index row, OnlineSoftmax& softmax, int lane, const Scale& scale) const {
    const bool wants_lse = problem_->lse.data != nullptr;
    if (!wants_lse && problem_->sinks.data == nullptr) return;
    const float lse = softmax.close(lane, sink(row), scale);
    if (wants_lse) problem_->lse.data[row_offset(problem_->lse, row)] = lse;
  }

 private:
  [[nodiscard]] RowSource<Element> rows_of(const Rows<const void>& tensor,
                                           const KeyRun& run) const {
    const Index first = run.page * tensor.batch_stride + run.row * tensor.row_stride +
                        kv_head() * tensor.head_stride;
    return {.first = static_cast<const Element*>(tensor.data) + first, .stride = tensor.row_stride};
  }
};

}  // namespace tileattn::cpu::TILEATTN_ISA
