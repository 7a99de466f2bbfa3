#include "runtime/gpu.hpp"

#include <array>
#include <exception>
#include <utility>
#include <vector>

#include "runtime/driver.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

constexpr int kOldestCapability = 80;

Gpu read_gpu(const Driver& cuda, int index) {
  CUdevice device = 0;
  cuda.check(cuda.cuDeviceGet(&device, index), "find GPU ", index);

  std::array<char, 256> name{};
  cuda.check(cuda.cuDeviceGetName(name.data(), name.size() - 1, device), "name GPU ", index);

  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    cuda.check(cuda.cuDeviceGetAttribute(&value, which, device), "describe GPU ", index);
    return value;
  };
  return {
      .index = index,
      .name = name.data(),
      .capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_bytes_per_cta = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .shared_bytes_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
  };
}

std::vector<Gpu> read_gpus(const Driver& cuda) {
  int count = 0;
  cuda.check(cuda.cuDeviceGetCount(&count), "count the GPUs");
  std::vector<Gpu> all(count);
  for (int index = 0; index < count; ++index) all[index] = read_gpu(cuda, index);
  return all;
}

const std::vector<Gpu>& gpus() {
  const Driver& cuda = driver();
  // Never destroyed: other threads may still be calling while the process exits.
  static const auto* const all = new std::vector(read_gpus(cuda));
  return *all;
}

}  // namespace

int gpu_count() {
  try {
    return static_cast<int>(gpus().size());
  } catch (const std::exception&) {
    return 0;
  }
}

const Gpu& gpu(int index) {
  const std::vector<Gpu>& all = gpus();
  if (index < 0 || std::cmp_greater_equal(index, all.size())) {
    refuse("there is no CUDA device ", index, ": the driver sees ", all.size(),
           ", numbered from 0. Check the device's index and CUDA_VISIBLE_DEVICES.");
  }
  const Gpu& found = all[index];
  if (found.capability < kOldestCapability) {
    fail("CUDA device ", index, " (", found.name, ") has compute capability ",
         found.capability / 10, '.', found.capability % 10,
         ", and tileattn needs 8.0 (Ampere) or newer. Use a newer GPU, or tensors on the CPU.");
  }
  return found;
}

const Gpu& gpu_of_device(int device) {
  for (const Gpu& each : gpus()) {
    CUdevice its_own = 0;
    driver().check(driver().cuDeviceGet(&its_own, each.index), "find GPU ", each.index);
    if (its_own == device) return each;
  }
  fail("a CUDA context is on device ", device, ", which the driver does not list");
}

std::string architecture_of(int capability) {
  // Hopper's own instructions exist only in the variant that runs on no other GPU.
  return concat("sm_", capability, capability == 90 ? "a" : "");
}

}  // namespace tileattn::runtime
