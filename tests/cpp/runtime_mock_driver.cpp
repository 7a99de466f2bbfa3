#include "runtime_mock_driver.hpp"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <span>
#include <string_view>
#include <utility>

struct CUctx_st {
  int card;
  int capability;
};

struct CUfunc_st {
  CUcontext context;
  int shared_limit = 48 << 10;
  int carveout_percent = -1;
};

struct CUmod_st {
  CUfunc_st function;
};

namespace {

constexpr int kMultiprocessors = 132;

std::array<CUctx_st, 3> contexts = {{{0, 90}, {1, 86}, {2, 75}}};
std::deque<CUmod_st> modules;
thread_local CUcontext current = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

int setting(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text == nullptr ? otherwise : static_cast<int>(std::strtol(text, nullptr, 10));
}

template <class Value>
CUresult answer(Value* destination, Value value) {
  *destination = value;
  return CUDA_SUCCESS;
}

CUresult read_launch(const CUlaunchConfig& config, CUfunction function, MockLaunch& launch) {
  if (function->context != current) return CUDA_ERROR_INVALID_HANDLE;
  launch = {.card = current->card,
            .ctas = config.gridDimX * config.gridDimY * config.gridDimZ,
            .threads = config.blockDimX * config.blockDimY * config.blockDimZ,
            .shared_bytes = config.sharedMemBytes,
            .carveout_percent = function->carveout_percent,
            .stream = config.hStream};
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (current->capability < 90) return CUDA_ERROR_NOT_SUPPORTED;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      launch.cluster = attribute.value.clusterDim.x;
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      launch.starts_early = attribute.value.programmaticStreamSerializationAllowed != 0;
    }
  }
  if (launch.ctas % launch.cluster != 0) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  if (launch.ctas == 0 || std::cmp_greater(launch.shared_bytes, function->shared_limit)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned /*flags*/) {
  return static_cast<CUresult>(setting("MOCK_CUDA_INIT_RESULT", CUDA_SUCCESS));
}

CUresult cuDriverGetVersion(int* version) {
  return answer(version, setting("MOCK_CUDA_VERSION", 13000));
}

CUresult cuGetErrorName(CUresult /*error*/, const char** name) {
  return answer(name, "MOCK_ERROR");
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return answer(text, "mocked"); }

CUresult cuDeviceGetCount(int* count) { return answer(count, static_cast<int>(contexts.size())); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, length, "Mock %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(value, contexts.at(device).capability / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(value, contexts.at(device).capability % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(value, kMultiprocessors);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(value, 227 << 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return answer(value, 228 << 10);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return answer(value, 50 << 20);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer(context, &contexts.at(device));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current); }

CUresult cuCtxSetCurrent(CUcontext context) { return answer(&current, context); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  // As if a graph were always being captured.
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (!std::string_view(static_cast<const char*>(image)).starts_with("\177ELF")) {
    return CUDA_ERROR_INVALID_IMAGE;
  }
  modules.push_back({.function = {.context = current}});
  return answer(loaded, &modules.back());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule loaded, const char* /*name*/) {
  return answer(function, &loaded->function);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return answer(&function->shared_limit, value);
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      return answer(&function->carveout_percent, value);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function,
                                      const CUlaunchConfig* config) {
  MockLaunch launch;
  const CUresult result = read_launch(*config, function, launch);
  *clusters = kMultiprocessors / static_cast<int>(launch.cluster);
  return result;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** /*extra*/) {
  return read_launch(*config, function, **static_cast<MockLaunch**>(parameters[0]));
}

// The mock's cards use the host's memory.
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream /*stream*/) {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  std::fill_n(reinterpret_cast<unsigned*>(to), count, value);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
