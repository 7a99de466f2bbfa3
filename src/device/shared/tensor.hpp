#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// A tensor in global memory, addressed by (sample, head, row). Strides count bytes.
template <class Byte>
struct Tensor {
  Byte* data;
  i64 sample_stride;
  i64 head_stride;
  i64 row_stride;

  [[nodiscard]] constexpr Byte* at(int sample, int head, int row) const {
    return data + sample * sample_stride + head * head_stride + row * row_stride;
  }
};

}  // namespace tileattn::device
