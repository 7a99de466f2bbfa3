// Whether strided views share memory. The answers are exact for every ordinary layout, such as
// slices of one fused tensor; a layout too tangled to decide quickly counts as overlapping.
#pragma once

#include <cstdint>

#include "tileattn/view.hpp"

namespace tileattn {

struct ByteRange {
  std::int64_t first;
  std::int64_t last;
};

/// The lowest and highest address of a view that is not empty.
ByteRange byte_range(const ConstView& view);

bool overlap(const ConstView& first, const ConstView& second);

/// Whether two different indices name the same element.
bool overlaps_itself(const ConstView& view);

}  // namespace tileattn
