// All that can be known of a forward kernel without running it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/common/problem_shape.hpp"
#include "runtime/compiler.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/config.hpp"
#include "tileattn/shape.hpp"

namespace tileattn::cuda {

/// What a config spends on a problem, by arithmetic alone. A tile counts in full even where it is
/// masked or reaches past the tensors.
struct Cost {
  int threads = 0;       ///< of one thread block
  int shared_bytes = 0;  ///< of one thread block
  std::int64_t ctas = 0;
  double steps = 0;  ///< pairs of a query tile and a key tile
  double gemm_flops = 0;
  double softmax_flops = 0;
  double bytes_moved = 0;  ///< between the SMs and global memory, of which L2 may serve much

  [[nodiscard]] double arithmetic_intensity() const {
    return (gemm_flops + softmax_flops) / bytes_moved;
  }
};

Cost cost_of(const ProblemShape& shape, const Config& config, const runtime::Gpu& gpu);

/// The blocks that each resource of an SM has room for.
struct Occupancy {
  int by_registers = 0;
  int by_shared_memory = 0;
  int by_threads = 0;
  int by_blocks = 0;

  [[nodiscard]] int ctas_per_sm() const {
    return std::min({by_registers, by_shared_memory, by_threads, by_blocks});
  }
};

Occupancy occupancy_of(int threads, int registers_per_thread, int shared_bytes,
                       const runtime::Gpu& gpu);

struct Inspection {
  runtime::KernelSource source;
  runtime::Cubin cubin;
  runtime::Resources resources;
  Cost cost;
  Occupancy occupancy;
};

/// Compiles the kernel, through the cache. The GPU need not be present, nor have room for it.
/// Throws if the config is not for that shape's dtype and head dim.
Inspection inspect(const Config& config, const Shape& sizes, const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
