#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.hpp"
#include "runtime/memory.hpp"

namespace tileattn::cuda {

/// Unit-normal inputs on a GPU, for candidates to be checked and timed on.
class TrialData {
 public:
  /// `shape` is a problem of contiguous tensors with null data.
  TrialData(const Problem& shape, const runtime::Gpu& gpu);

  /// The same problem on different inputs, enough of them that none stays in the L2.
  [[nodiscard]] const std::vector<Problem>& problems() const { return problems_; }

  /// Fills the output with NaN.
  void poison_output();

  /// Whether the output now holds the first problem's result, judged by the CPU back end in fp32 on
  /// some of its rows.
  [[nodiscard]] bool output_is_right() const;

 private:
  struct Row {
    std::int64_t offset;
    std::vector<float> values;
  };

  /// Rows of the inputs as contiguous fp32. `first` and `stride` count elements.
  [[nodiscard]] std::vector<float> input_rows(std::int64_t first, std::int64_t rows,
                                              std::int64_t stride) const;
  [[nodiscard]] Row expected_row(std::int64_t batch, std::int64_t query, std::int64_t head) const;

  Problem shape_;
  std::int64_t input_bytes_;  // of an element
  std::int64_t q_elements_;
  std::int64_t k_elements_;
  int sets_;
  std::vector<float> pool_;  // the inputs repeat it
  runtime::DeviceBuffer inputs_;
  runtime::DeviceBuffer output_;
  std::vector<Problem> problems_;
  std::vector<Row> expected_;
};

}  // namespace tileattn::cuda
