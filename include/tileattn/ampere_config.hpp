// Also compiled into the GPU kernels, so it includes no standard header.
#pragma once

#include "tileattn/dtype.hpp"

namespace tileattn {

/// A forward kernel of the Ampere family, which runs on compute capability 8.0 and newer.
struct AmpereConfig {
  DType dtype = DType::fp16;
  int d_head = 128;  ///< tile width: 32, 64, 96, 128, 192, 256, 512 or 576
  int B_r = 64;      ///< query rows per thread block: 64 or 128
  int B_c = 64;      ///< keys per step: 32, 64 or 128
  int n_warps = 4;   ///< 4 or 8

  bool async_copy = true;         ///< cp.async rather than loads through registers
  bool eager_load_blocks = true;  ///< copy the next tile during the current GEMM
  bool swizzled = true;           ///< shared tiles free of bank conflicts

  /// How many 8-wide fragments along a GEMM's inner axis are loaded to registers at a time.
  /// 0 loads the whole tile; for Q, once before the loop.
  int Q_mma_load_K_tiles = 0;
  int K_mma_load_K_tiles = 2;
  int V_mma_load_K_tiles = 2;

  bool mma_double_buffer_loads = false;  ///< load the next fragments while multiplying these
  bool optimized_softmax = true;         ///< fold the scale into exp2, and rescale lazily

  friend constexpr bool operator==(const AmpereConfig&, const AmpereConfig&) = default;
};

}  // namespace tileattn
