#include "cpu/captured_gradient.hpp"

#include <algorithm>

#include "device/shared/types.hpp"

namespace tileattn::cpu {
namespace {

std::uint64_t entry_count(const View& view) {
  std::uint64_t count = 1;
  for (const std::int64_t size : view.shape) count *= size;
  return count;
}

}  // namespace

CapturedGradient::CapturedGradient(const View& gradient)
    : gradient_(gradient), pages_(device::ceil_div(entry_count(gradient), kPageEntries)) {}

void CapturedGradient::clear(const View& gradient) {
  std::fill_n(static_cast<float*>(gradient.data), entry_count(gradient), 0.0F);
}

void CapturedGradient::flush() {
  for (const std::uint64_t number : touched_) {
    const std::unique_ptr<Page> page = std::move(pages_[number]);
    const std::uint64_t first = number * kPageEntries;
    const std::uint64_t count = std::min(kPageEntries, entry_count(gradient_) - first);
    float* const sums = static_cast<float*>(gradient_.data) + first;
    for (std::uint64_t i = 0; i < count; ++i) sums[i] = static_cast<float>(sums[i] + (*page)[i]);
  }
  touched_.clear();
}

}  // namespace tileattn::cpu
