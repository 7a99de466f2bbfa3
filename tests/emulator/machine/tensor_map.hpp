#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "substitute/instructions.hpp"

namespace emulator {

/// What the emulator keeps in a tensor map: 16-bit elements on five axes, copied in boxes of whole
/// swizzled rows.
struct TensorDescription {
  const char* data;
  std::array<std::int64_t, 5> sizes;    ///< from the contiguous axis outwards
  std::array<std::int64_t, 4> strides;  ///< in bytes, of the outer axes
  u32 row_bytes;
  u32 box_rows;
  u32 box_heads;
};

struct Box {
  u32 row_bytes;
  std::vector<char> bytes;  ///< swizzled, with zeros for what lies outside the tensor
};

/// The chunks of a box that lie inside the tensor.
struct BoxParts {
  struct Part {
    const char* global;
    u32 offset;  ///< in the swizzled box
    int size;
  };

  u32 row_bytes;
  u32 bytes;
  std::vector<Part> parts = {};
};

/// Both fault if a part inside the tensor is not allocated.
BoxParts parts_of_box(const TensorMap& map, Corner corner, Site site);
Box read_box(const TensorMap& map, Corner corner, Site site);

/// With rows of 128 bytes, bits 4 to 6 of an address are XORed with bits 7 to 9; with rows of 64,
/// bits 4 and 5 with bits 7 and 8.
constexpr u32 swizzled(u32 address, u32 row_bytes) {
  return address ^ (address >> 3 & (row_bytes - 16));
}

}  // namespace emulator
