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

}  // namespace tileattn::device
