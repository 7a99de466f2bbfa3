// The grids and launch arguments that all families share.
#pragma once

#include <cstdint>

#include "core/describe.hpp"
#include "cuda/common/problem_shape.hpp"
#include "device/shared/forward_arguments.hpp"
#include "runtime/gpu.hpp"

namespace tileattn::cuda {

/// The tiles of a problem: `blocks` for each head of each batch entry. A packed batch is one entry,
/// whose blocks are slots.
struct TileGrid {
  int batch;
  int heads;
  int blocks;

  [[nodiscard]] int tiles() const { return batch * heads * blocks; }

  /// With so many heads side by side, and at least `last_heads` at the end.
  [[nodiscard]] device::TileOrder order(int section_heads, int last_heads = 1) const {
    return {batch, heads, blocks, section_heads, last_heads};
  }
};

/// A tile has `tile_rows` queries of up to `tile_heads` heads of a group. Throws if there are too
/// many.
TileGrid query_grid(const ProblemShape& shape, int tile_rows, int tile_heads = 1);

/// The same for tiles of keys, with `splits` heads for each KV head.
TileGrid key_grid(const ProblemShape& shape, int tile_rows, int splits = 1);

/// Longest first, among as many heads as the GPU's L2 holds the keys and values of.
device::TileOrder query_order(const ProblemShape& shape, const TileGrid& grid,
                              const runtime::Gpu& gpu);

/// The device's form of a tensor, whose strides count bytes.
template <class Byte, class Element>
device::Tensor<Byte> in_bytes(const Rows<Element>& rows, std::int64_t element_size) {
  return {reinterpret_cast<Byte*>(rows.data), rows.batch_stride * element_size,
          rows.head_stride * element_size, rows.row_stride * element_size};
}

inline device::Tensor<const char> in_bytes(const Rows<const void>& rows, DType dtype) {
  return in_bytes<const char>(rows, size_of(dtype));
}

inline device::Tensor<char> in_bytes(const Rows<void>& rows, DType dtype) {
  return in_bytes<char>(rows, size_of(dtype));
}

device::ForwardProblem forward_arguments(const Problem& problem, const ProblemShape& shape);

device::PageCheck page_check(const Problem& problem, const device::PageTable& table);

}  // namespace tileattn::cuda
