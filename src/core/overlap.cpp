#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

#include "core/describe.hpp"
#include "core/views.hpp"

namespace tileattn {
namespace {

/// The byte offsets `sum(step * i)` that can be reached with each `i` from 0 to its `last`.
class Lattice {
 public:
  void add(std::int64_t step, std::int64_t last) {
    if (step == 0 || last == 0) return;
    span_ += step * last;
    // Kept sorted by falling step, with equal steps merged.
    int place = 0;
    while (place < size_ && terms_[place].step > step) ++place;
    if (place < size_ && terms_[place].step == step) {
      terms_[place].last += last;
      return;
    }
    for (int i = size_++; i > place; --i) terms_[i] = terms_[i - 1];
    terms_[place] = {step, last};
  }

  [[nodiscard]] bool may_reach(std::int64_t offset) const {
    int budget = 100'000;
    return may_reach(offset, 0, span_, budget);
  }

 private:
  struct Term {
    std::int64_t step;
    std::int64_t last;
  };

  /// `span` is the largest offset that the terms from `first` on can add up to.
  bool may_reach(std::int64_t offset, int first, std::int64_t span, int& budget) const {
    if (offset < 0 || offset > span) return false;
    if (first == size_ || --budget < 0) return true;
    const auto [step, last] = terms_[first];
    const std::int64_t rest = span - step * last;
    for (auto i = std::min(last, offset / step); i >= 0 && offset - i * step <= rest; --i) {
      if (may_reach(offset - i * step, first + 1, rest, budget)) return true;
    }
    return false;
  }

  std::array<Term, 2 * Axes::kMaxRank + 1> terms_{};
  int size_ = 0;
  std::int64_t span_ = 0;
};

}  // namespace

ByteRange byte_range(const ConstView& view) {
  const auto address = static_cast<std::int64_t>(reinterpret_cast<std::intptr_t>(view.data));
  ByteRange range{address, address + size_of(view.dtype) - 1};
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    const std::int64_t reach = view.strides[axis] * (view.shape[axis] - 1) * size_of(view.dtype);
    (reach < 0 ? range.first : range.last) += reach;
  }
  return range;
}

bool overlap(const ConstView& first, const ConstView& second) {
  if (first.empty() || second.empty()) return false;
  const ByteRange a = byte_range(first);
  const ByteRange b = byte_range(second);
  if (a.last < b.first || b.last < a.first) return false;

  // A shared byte is some steps up from a.first and some steps down from b.last.
  Lattice steps;
  for (const ConstView* view : {&first, &second}) {
    const std::int64_t element = size_of(view->dtype);
    steps.add(1, element - 1);
    for (int axis = 0; axis < view->shape.rank(); ++axis) {
      if (view->shape[axis] > 1) {
        steps.add(std::abs(view->strides[axis]) * element, view->shape[axis] - 1);
      }
    }
  }
  return steps.may_reach(b.last - a.first);
}

bool overlaps_itself(const ConstView& view) {
  if (view.empty()) return false;
  // Each axis must step over everything that the axes with smaller strides cover.
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] == 1) continue;
    const std::int64_t stride = std::abs(view.strides[axis]);
    std::int64_t covered = 0;
    for (int inner = 0; inner < view.shape.rank(); ++inner) {
      if (inner != axis && std::abs(view.strides[inner]) <= stride) {
        covered += std::abs(view.strides[inner]) * (view.shape[inner] - 1);
      }
    }
    if (stride <= covered) return true;
  }
  return false;
}

}  // namespace tileattn
