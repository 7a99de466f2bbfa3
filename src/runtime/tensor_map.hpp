#pragma once

#include <array>
#include <cstdint>

namespace tileattn::runtime {

/// A tensor of 16-bit elements on five axes, and the box that TMA copies of it at a time.
struct BoxedTensor {
  const void* data;
  std::array<std::uint64_t, 5> sizes;    ///< from the contiguous axis outwards
  std::array<std::uint64_t, 4> strides;  ///< of the outer axes: multiples of 16 bytes, below 2^40
  std::uint32_t box_columns;             ///< 32 or 64; they arrive swizzled
  std::uint32_t box_rows;
  std::uint32_t box_heads = 1;  ///< along the fourth axis; each has all the rows

  friend bool operator==(const BoxedTensor&, const BoxedTensor&) = default;
};

/// Fills the 128 bytes at `map`. A context must be current.
void encode_tensor_map(void* map, const BoxedTensor& tensor);

}  // namespace tileattn::runtime
