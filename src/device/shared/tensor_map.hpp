#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// The driver's description of a tensor for TMA. Its contents are private to the GPU.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// Where a box begins in a tensor, from the contiguous axis outwards.
struct Corner {
  int column;
  int row;
  int origin;  ///< the row of the tensor from which `row` counts
  int head;
  int batch;
};

}  // namespace tileattn::device
