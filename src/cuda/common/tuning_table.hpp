// A tuning table, as text and as entries. docs/tuning.md specifies the format.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/common/problem_shape.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

class TuningTable {
 public:
  static constexpr int kVersion = 1;

  struct Entry {
    std::string gpu;  ///< a name or an architecture, in lower-case letters and digits
    ProblemClass problem;
    Config config;
    int line;  ///< from 1
  };

  /// Never throws: what cannot be read becomes a complaint, and the other lines still count.
  explicit TuningTable(std::string_view bytes = {});

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  /// Such as "line 7: ...".
  [[nodiscard]] const std::vector<std::string>& complaints() const { return complaints_; }

  /// The last entry for the GPU's name, else for its architecture; null if there is neither.
  [[nodiscard]] const Entry* find(const ProblemClass& problem, const runtime::Gpu& gpu) const;

  /// The text with this entry in place of any for the same GPU and class. All other lines stay.
  [[nodiscard]] std::string text_with(const runtime::Gpu& gpu, const ProblemClass& problem,
                                      const Config& config, std::string_view comment) const;

 private:
  void read_line(std::string_view line, int number);

  std::vector<std::string> lines_;
  std::vector<Entry> entries_;
  std::vector<std::string> complaints_;
  int version_ = 0;  // until a line states it
};

}  // namespace tileattn::cuda
