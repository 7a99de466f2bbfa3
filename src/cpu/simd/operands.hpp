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

/// A task's rows in the forward's tensors. The output has Element, and so has each input that is
/// not e4m3.
template <class Element>
class Operands : public TaskRows {
 public:
  using TaskRows::TaskRows;

  [[nodiscard]] KeyRun run_from(Index key) const {
    const Index* const chosen = sequence().chosen;
    KeyRun run = key_run(problem_->cache, sequence().batch,
                         sequence().first_key + (chosen != nullptr ? chosen[key] : key));
    if (chosen != nullptr) run.keys = 1;
    return run;
  }

  /// Calls `visit` with the RowSources of a run's keys and of its values.
  template <class Visit>
  void with_keys_and_values(const KeyRun& run, Visit visit) const {
    if (problem_->fp8 == device::Fp8::none) {
      visit(rows_of<Element>(problem_->k, run), rows_of<Element>(problem_->v, run));
    } else {
      visit(rows_of<E4m3>(problem_->k, run), rows_of<E4m3>(problem_->v, run));
    }
  }

  /// Calls `visit` with an element of q, whose type is all that matters.
  template <class Visit>
  void with_query_element(Visit visit) const {
    if (problem_->fp8 == device::Fp8::qkv) return visit(E4m3{});
    visit(Element{});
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

  /// Gives the row's sink to its lane of `softmax`, and writes its sums and its largest score.
  void finalize(Index row, OnlineSoftmax& softmax, int lane, const Scale& scale) const {
    if (const auto& sums = problem_->row_sums; sums.data != nullptr) {
      sums.data[row_offset(sums, row)] = softmax.row_sum(lane);
    }
    if (const auto& maxima = problem_->max_scores; maxima.data != nullptr) {
      maxima.data[row_offset(maxima, row)] = softmax.max_score(lane, scale);
    }
    const bool wants_lse = problem_->lse.data != nullptr;
    if (!wants_lse && problem_->sinks.data == nullptr) return;
    const float lse = softmax.finalize(lane, sink(row), scale);
    if (wants_lse) problem_->lse.data[row_offset(problem_->lse, row)] = lse;
  }

 private:
  template <class Stored>
  [[nodiscard]] RowSource<Stored> rows_of(const Rows<const void>& tensor, const KeyRun& run) const {
    const Index first = run.page * tensor.batch_stride + run.row * tensor.row_stride +
                        kv_head() * tensor.head_stride;
    return {.first = static_cast<const Stored*>(tensor.data) + first, .stride = tensor.row_stride};
  }
};

}  // namespace tileattn::cpu::TILEATTN_ISA
