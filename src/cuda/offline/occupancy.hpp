// How many thread blocks of a kernel share one SM.
#pragma once

#include <algorithm>

#include "runtime/gpu.hpp"

namespace tileattn::cuda {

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

}  // namespace tileattn::cuda
