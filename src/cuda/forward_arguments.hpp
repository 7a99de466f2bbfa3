// The launch arguments that all families share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "device/shared/forward_arguments.hpp"
#include "runtime/gpu.hpp"

namespace tileattn::cuda {

/// How a forward call's workspace begins: with the counter from which a kernel deals tiles of
/// unequal length, and then the count of a large packed batch's sequences.
inline constexpr std::size_t kTileCounterBytes = 16;

template <class Byte, class Element>
device::Tensor<Byte> in_bytes(const Rows<Element>& rows, std::int64_t element_size = 2) {
  return {.data = reinterpret_cast<Byte*>(rows.data),
          .batch_stride = rows.batch_stride * element_size,
          .head_stride = rows.head_stride * element_size,
          .row_stride = rows.row_stride * element_size};
}

/// Whether no run of keys that begins at a multiple of kPageRun crosses from one page to another.
bool has_whole_runs(const Cache& cache);

/// The tiles of a problem: `blocks` for each head of each sample. A packed batch is one sample,
/// whose blocks are slots.
struct TileGrid {
  int batch_size;
  int heads;
  int blocks;

  [[nodiscard]] int tiles() const { return batch_size * heads * blocks; }
};

/// Throws if there are too many tiles.
TileGrid tile_grid(const Problem& problem, int tile_rows);

/// The same for tiles of keys, with `shares` heads for each KV head.
TileGrid key_tile_grid(const Problem& problem, int tile_rows, int splits = 1);

/// Longest first, among as many heads as the GPU's L2 holds the keys and values of.
device::TileOrder tile_order(const Problem& problem, const TileGrid& grid, const runtime::Gpu& gpu);

/// All rows of the tensors.
device::Sequence whole_sequence(const Problem& problem);

device::ForwardProblem forward_problem(const Problem& problem);

}  // namespace tileattn::cuda
