#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "tileattn/view.hpp"

namespace tileattn::cpu {

/// One task's terms of the gradient of a captured array. It has memory only for the pages that the
/// task touches, since the array may be as large as all the scores.
class CapturedGradient {
 public:
  /// The gradient is contiguous fp32.
  explicit CapturedGradient(const View& gradient);

  /// Overwrites a gradient with zeros.
  static void clear(const View& gradient);

  [[nodiscard]] const View& view() const { return gradient_; }

  void add(std::int64_t offset, double term) {
    std::unique_ptr<Page>& page = pages_[offset / kPageEntries];
    if (!page) {
      page = std::make_unique<Page>();
      touched_.push_back(offset / kPageEntries);
    }
    (*page)[offset % kPageEntries] += term;
  }

  /// Adds the terms to the gradient, and forgets them. Only one thread may do so at a time.
  void flush();

 private:
  static constexpr std::uint64_t kPageEntries = 256;
  using Page = std::array<double, kPageEntries>;

  View gradient_;
  std::vector<std::unique_ptr<Page>> pages_;
  std::vector<std::uint64_t> touched_;
};

}  // namespace tileattn::cpu
