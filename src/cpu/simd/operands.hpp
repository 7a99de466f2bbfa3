#pragma once

#include "core/problem.hpp"
#include "cpu/sequences.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/task_rows.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// A task's rows in the forward's tensors.
template <class Element>
class Operands : public TaskRows {
 public:
  using TaskRows::TaskRows;

  [[nodiscard]] KeyRun run_from(Index key) const {
    return key_run(problem_->cache, sequence().batch, sequence().first_key + key);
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
  [[gnu::always_inline]] void prefetch_queries(Index first, Index count) const {
    prefetch_rows(problem_->q, first, count, dim());
  }

  /// Where a row's output goes.
  struct Out {
    /// Writes the columns from `first` on, of which `left` exist.
    void write(Floats values, Index first, Index left) const {
      store(values, elements + first, left);
      if (residuals != nullptr) store_residuals<Element>(values, residuals + first);
    }

    Element* elements;
    std::uint8_t* residuals;  ///< null if there are none
  };

  /// Also prefetches it.
  [[nodiscard]] Out out(Index row) const {
    Out out{static_cast<Element*>(problem_->out.data) + row_offset(problem_->out, row), nullptr};
    prefetch_row(out.elements, problem_->dtype, 0, dim_v());
    if (const auto& residuals = problem_->residuals; residuals.row_stride != 0) {
      out.residuals = residuals.data + row_offset(residuals, row);
      prefetch(out.residuals, 0, residuals.row_stride);
      std::memset(out.residuals + dim_v(), 0, residuals.row_stride - dim_v());
    }
    return out;
  }

  /// Gives the row's sink to its lane of `softmax`, and writes its sums.
  void finalize(Index row, OnlineSoftmax& softmax, int lane, const Scale& scale) const {
    if (const auto& sums = problem_->row_sums; sums.data != nullptr) {
      sums.data[row_offset(sums, row)] = softmax.row_sum(lane);
    }
    const bool wants_lse = problem_->lse.data != nullptr;
    if (!wants_lse && problem_->sinks.data == nullptr) return;
    const float lse = softmax.finalize(lane, sink(row), scale);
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
