#include "runtime/driver.hpp"

#include <pthread.h>

#include <atomic>
#include <string_view>

#include "runtime/gpu.hpp"
#include "util/files.hpp"

namespace tileattn::runtime {
namespace {

constexpr int kOldestCudaMajor = 12;

constexpr std::string_view kForkAdvice =
    "CUDA cannot be used in a process that was forked after CUDA was initialised. Start worker "
    "processes with the 'spawn' method, or fork before the first use of the GPU.";

std::atomic<bool> forked_after_initialising = false;

Driver open_driver() {
  const auto chosen = path_from_environment("TILEATTN_DRIVER");
  try {
    return {SharedLibrary::permanent(chosen.value_or("libcuda.so.1"))};
  } catch (const Error& error) {
    if (chosen) {
      fail("TILEATTN_DRIVER does not name a usable CUDA driver (", error.what(),
           "). Point it at libcuda.so.1, or unset it.");
    }
    fail("the NVIDIA driver could not be loaded (", error.what(),
         "). Install it, give the container access to the GPU (docker run --gpus all), or set "
         "TILEATTN_DRIVER to the path of libcuda.so.1. Tensors on the CPU need no driver.");
  }
}

struct CudaVersion {
  int major;
  int minor;
};

CudaVersion version_of(const Driver& cuda) {
  const int version = cuda.version();
  return {.major = version / 1000, .minor = version % 1000 / 10};
}

std::string_view advice_on_initialising(CUresult result) {
  switch (result) {
    case CUDA_ERROR_NO_DEVICE:
      return "Check that nvidia-smi lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it.";
    case CUDA_ERROR_NOT_INITIALIZED:  // what a child gets when another library initialised CUDA
      return kForkAdvice;
    case CUDA_ERROR_STUB_LIBRARY:
      return "This is the toolkit's stub, not a driver: take its 'stubs' folder out of "
             "LD_LIBRARY_PATH.";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
      return "The driver's library and its kernel module differ: reboot after a driver update.";
    default:
      return "Check that nvidia-smi works.";
  }
}

Driver initialise_driver() {
  Driver cuda = open_driver();
  if (const CUresult result = cuda.cuInit(0); result != CUDA_SUCCESS) {
    fail("the CUDA driver could not start: ", cuda.describe(result), ". ",
         advice_on_initialising(result));
  }
  if (const CudaVersion version = version_of(cuda); version.major < kOldestCudaMajor) {
    fail("the NVIDIA driver is too old: it runs CUDA ", version.major, '.', version.minor,
         ", and tileattn needs ", kOldestCudaMajor, ".0. Update it to release 525 or newer.");
  }
  pthread_atfork(nullptr, nullptr, [] { forked_after_initialising = true; });
  return cuda;
}

}  // namespace

int Driver::version() const {
  int number = 0;
  check(cuDriverGetVersion(&number), "report its version");
  return number;
}

std::string Driver::describe(CUresult result) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
    return concat("error ", static_cast<int>(result));
  }
  return concat(name, " (", meaning, ')');
}

const Driver& driver() {
  if (forked_after_initialising.load(std::memory_order_relaxed)) fail(kForkAdvice);
  // Runs again if it threw. Never destroyed: other threads may still call while the process exits.
  static const auto* const instance = new Driver(initialise_driver());
  return *instance;
}

std::string describe_driver() {
  const auto [major, minor] = version_of(driver());
  return concat("CUDA ", major, '.', minor, " (", driver().library.file().string(), ')');
}

std::optional<int> driver_major_version() {
  try {
    return version_of(open_driver()).major;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace tileattn::runtime
