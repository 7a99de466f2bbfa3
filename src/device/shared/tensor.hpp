// Tensors in global memory, as threads and TMA address them.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// A tensor in global memory, addressed by (sequence, head, row). Strides count bytes.
template <class Byte>
struct Tensor {
  Byte* data;
  i64 batch_stride;
  i64 head_stride;
  i64 row_stride;

  [[nodiscard]] constexpr Byte* at(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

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
