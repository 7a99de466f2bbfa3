// Rounds doubles to floats, or writes zeros. Each thread has one entry.
#pragma once

#include "device/ptx/kernel.cuh"
#include "device/ptx/memory.cuh"
#include "device/shared/captured_arguments.hpp"

namespace tileattn::device {

struct RoundSums {
  using Arguments = RoundSumsArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    const i64 entry = i64{ptx::block_index()} * kThreads + ptx::thread_index();
    if (entry >= arguments.count) return;
    const u64 bits =
        arguments.sums != nullptr ? ptx::load_bits<8>(arguments.sums + entry * sizeof(double)) : 0;
    ptx::store_global(arguments.floats + entry * kFloatBytes,
                      static_cast<float>(bit_cast<double>(bits)));
  }
};

}  // namespace tileattn::device
