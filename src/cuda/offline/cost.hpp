#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/config.hpp"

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

Cost cost_of(const Problem& problem, const Config& config, const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
