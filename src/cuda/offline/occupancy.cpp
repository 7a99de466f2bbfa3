#include "cuda/offline/occupancy.hpp"

#include "device/shared/types.hpp"

namespace tileattn::cuda {
namespace {

constexpr int kWarpSize = 32;

// A warp takes all its registers from one of the SM's four partitions.
constexpr int kPartitions = 4;
constexpr int kRegistersPerPartition = 16384;
constexpr int kRegisterGranule = 256;

constexpr int kReservedSharedBytes = 1024;
constexpr int kSharedGranule = 128;

struct SmLimits {
  int warps;
  int blocks;
};

SmLimits limits_of(int capability) {
  switch (capability) {
    case 80:
    case 90:
    case 100:
    case 103:
      return {.warps = 64, .blocks = 32};
    case 86:
    case 87:
      return {.warps = 48, .blocks = 16};
    default:
      return {.warps = 48, .blocks = 24};
  }
}

}  // namespace

Occupancy occupancy_of(int threads, int registers_per_thread, int shared_bytes,
                       const runtime::Gpu& gpu) {
  const SmLimits limits = limits_of(gpu.capability);
  const int warps = device::ceil_div(threads, kWarpSize);
  const int registers_per_warp =
      device::round_up(registers_per_thread * kWarpSize, kRegisterGranule);
  const int shared_per_cta = device::round_up(shared_bytes + kReservedSharedBytes, kSharedGranule);
  return {.by_registers = kRegistersPerPartition / registers_per_warp * kPartitions / warps,
          .by_shared_memory = gpu.shared_bytes_per_sm / shared_per_cta,
          .by_threads = limits.warps / warps,
          .by_blocks = limits.blocks};
}

}  // namespace tileattn::cuda
