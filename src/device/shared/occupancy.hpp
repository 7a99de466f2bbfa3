// How many thread blocks an SM holds.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

inline constexpr int kMostSharedBytesPerSm = 228 * 1024;

/// The driver keeps 1 KiB for each block.
constexpr int blocks_in_shared(int shared_bytes_per_sm, int shared_bytes) {
  return shared_bytes_per_sm / (shared_bytes + 1024);
}

/// Each of an SM's four partitions has its own registers.
constexpr int blocks_in_registers(int warps, int registers) {
  return 4 * (16384 / (32 * min_of(round_up(registers, 8), 256))) / warps;
}

}  // namespace tileattn::device
