#include "machine/tensor_map.hpp"

#include <algorithm>
#include <cstring>

#include "machine/memory.hpp"
#include "machine/scheduler.hpp"

namespace emulator {
namespace {

/// Null outside the tensor.
const char* row_at(const TensorDescription& tensor, const std::array<long, 4>& index) {
  auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  for (int axis = 0; axis < 4; ++axis) {
    if (index[axis] < 0 || index[axis] >= tensor.sizes[axis + 1]) return nullptr;
    address += index[axis] * tensor.strides[axis];
  }
  return reinterpret_cast<const char*>(address);
}

}  // namespace

BoxParts parts_of_box(const TensorMap& map, Corner corner, Site site) {
  TensorDescription tensor{};
  std::memcpy(&tensor, &map, sizeof tensor);
  if (tensor.row_bytes == 0) fault(site, "the tensor map was never encoded");
  check_allocated(tensor.data, 1,
                  site);  // a GPU needs that even for a box that reads nothing there
  if (corner.column % 8 != 0) fault(site, "column ", corner.column, " is not aligned to 16 bytes");

  BoxParts box{tensor.row_bytes, tensor.box_heads * tensor.box_rows * tensor.row_bytes};
  for (u32 offset = 0; offset < box.bytes; offset += sizeof(Chunk)) {
    const long index = offset / box.row_bytes;
    const char* row = row_at(tensor, {corner.row + index % tensor.box_rows, corner.origin,
                                      corner.head + index / tensor.box_rows, corner.batch});
    const long first = 2L * corner.column + offset % box.row_bytes;
    const long size = std::min<long>(sizeof(Chunk), 2 * tensor.sizes[0] - first);
    if (row == nullptr || first < 0 || size <= 0) continue;
    check_allocated(row + first, size, site);
    box.parts.push_back({row + first, swizzled(offset, box.row_bytes), static_cast<int>(size)});
  }
  return box;
}

Box read_box(const TensorMap& map, Corner corner, Site site) {
  const BoxParts found = parts_of_box(map, corner, site);
  Box box{found.row_bytes, std::vector<char>(found.bytes)};
  for (const auto& [global, offset, size] : found.parts)
    std::memcpy(&box.bytes[offset], global, size);
  return box;
}

}  // namespace emulator
