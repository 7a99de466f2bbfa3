#pragma once

#include <cstdint>
#include <string>

namespace tileattn::runtime {

/// What kernel selection needs to know of a GPU.
struct Gpu {
  int index = 0;
  std::string name;
  int capability = 0;  ///< 10 * major + minor
  int sm_count = 0;
  int shared_bytes_per_cta = 0;  ///< the most that a kernel can opt in to
  int shared_bytes_per_sm = 0;
  std::int64_t l2_bytes = 0;

  friend bool operator==(const Gpu&, const Gpu&) = default;
};

/// The driver's CUDA version and file. Starts it, and throws if there is none.
std::string describe_driver();

/// How many GPUs the driver sees; 0 without a driver. Never throws.
int gpu_count();

/// Cheap after the first call. Throws, saying what to do, if the driver is missing, there is no
/// such GPU, or its capability is below 8.0.
const Gpu& gpu(int index);

/// The GPU that the driver's `CUdevice` stands for, even one that is too old.
const Gpu& gpu_of_device(int device);

/// The compiler's name for a capability: "sm_80", "sm_90a".
std::string architecture_of(int capability);

}  // namespace tileattn::runtime
