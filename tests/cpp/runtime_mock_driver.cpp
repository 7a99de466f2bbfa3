#include "runtime_mock_driver.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

/// It stands for the library, its kernel and that kernel's function in every context.
struct CUfunc_st {
  bool is_sound;
  std::array<int, 3> shared_limits{48 << 10, 48 << 10, 48 << 10};  // by GPU
  int carveout_percent = -1;
};

namespace {

constexpr std::array kCapabilities = {90, 86, 75};

std::array<CUctx_st, 3> primaries = {{{0, 100}, {1, 101}, {2, 102}}};
std::deque<CUfunc_st> functions;
std::deque<std::vector<unsigned>> allocations;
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

int driver_version() { return setting("MOCK_CUDA_VERSION", 13000); }

bool is_default(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

/// Whether the stream's context is the current one.
bool is_at_home(CUstream stream) {
  return current != nullptr && (is_default(stream) || stream->context == current);
}

/// As if a graph were always being captured.
CUresult require_leave_to_allocate() {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS
                                                        : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult read_launch(const CUlaunchConfig& config, CUfunction function, MockLaunch& launch) {
  if (!is_at_home(config.hStream)) return CUDA_ERROR_INVALID_HANDLE;
  launch = {.gpu = current->gpu,
            .ctas = config.gridDimX * config.gridDimY * config.gridDimZ,
            .threads = config.blockDimX * config.blockDimY * config.blockDimZ,
            .shared_bytes = config.sharedMemBytes,
            .carveout_percent = function->carveout_percent,
            .stream = config.hStream,
            .context = current};
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (kCapabilities.at(current->gpu) < 90) return CUDA_ERROR_NOT_SUPPORTED;
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      launch.cluster = attribute.value.clusterDim.x;
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      launch.is_dependent = attribute.value.programmaticStreamSerializationAllowed != 0;
    }
  }
  if (launch.ctas % launch.cluster != 0 || (launch.cluster > 1 && !current->has_clusters)) {
    return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  }
  if (launch.ctas == 0 ||
      std::cmp_greater(launch.shared_bytes, function->shared_limits.at(current->gpu))) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned /*flags*/) {
  return static_cast<CUresult>(setting("MOCK_CUDA_INIT_RESULT", CUDA_SUCCESS));
}

CUresult cuDriverGetVersion(int* version) { return answer(version, driver_version()); }

CUresult cuGetErrorName(CUresult /*error*/, const char** name) {
  return answer(name, "MOCK_ERROR");
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return answer(text, "mocked"); }

CUresult cuDeviceGetCount(int* count) { return answer(count, static_cast<int>(primaries.size())); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, length, "Mock %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(value, kCapabilities.at(device) / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(value, kCapabilities.at(device) % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(value, primaries.at(device).multiprocessors);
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
  return answer(context, &primaries.at(device));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current); }

CUresult cuCtxSetCurrent(CUcontext context) { return answer(&current, context); }

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return context->id == 0 ? CUDA_ERROR_CONTEXT_IS_DESTROYED : answer(id, context->id);
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return current == nullptr ? CUDA_ERROR_INVALID_CONTEXT : answer(device, current->gpu);
}

CUresult cuCtxGetDevResource(CUcontext context, CUdevResource* resource, CUdevResourceType type) {
  if (driver_version() < 12040) std::abort();  // such a driver has no such function
  if (type != CU_DEV_RESOURCE_TYPE_SM) return CUDA_ERROR_INVALID_RESOURCE_TYPE;
  return answer(&resource->sm.smCount, static_cast<unsigned>(context->multiprocessors));
}

CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) {
  return answer(context, reinterpret_cast<CUcontext>(green));
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  if (stream->context->is_green && driver_version() < 13000) return CUDA_ERROR_NOT_SUPPORTED;
  return answer(context, stream->context);
}

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) {
  return answer(
      green, stream->context->is_green ? reinterpret_cast<CUgreenCtx>(stream->context) : nullptr);
}

// The default streams of all contexts have one id here, which only makes it harder for callers.
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return answer(id, is_default(stream) ? 0 : stream->id);
}

CUresult cuStreamIsCapturing(CUstream /*stream*/, CUstreamCaptureStatus* status) {
  return answer(status, static_cast<CUstreamCaptureStatus>(setting("MOCK_CUDA_CAPTURE_STATUS", 0)));
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return answer(stream, new CUstream_st{current});
}

CUresult cuStreamSynchronize(CUstream /*stream*/) { return require_leave_to_allocate(); }

CUresult cuStreamDestroy(CUstream stream) {
  delete stream;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option* /*options*/,
                           void** /*values*/, unsigned /*count*/, CUlibraryOption* /*options*/,
                           void** /*values*/, unsigned /*count*/) {
  functions.push_back({std::string_view(static_cast<const char*>(image)).starts_with("\177ELF")});
  return answer(library, reinterpret_cast<CUlibrary>(&functions.back()));
}

CUresult cuLibraryUnload(CUlibrary /*library*/) { return CUDA_SUCCESS; }

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* /*name*/) {
  return answer(kernel, reinterpret_cast<CUkernel>(library));
}

// Loading is lazy, so a bad image shows only here.
CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  *function = reinterpret_cast<CUfunction>(kernel);
  return (*function)->is_sound ? require_leave_to_allocate() : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  auto* const function = reinterpret_cast<CUfunction>(kernel);
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return answer(&function->shared_limits.at(device), value);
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
  *clusters = current->multiprocessors / static_cast<int>(launch.cluster);
  return result;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** /*extra*/) {
  return read_launch(*config, function, **static_cast<MockLaunch**>(parameters[0]));
}

// The mock's GPUs use the host's memory.
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  if (size > 1 << 20) return CUDA_ERROR_OUT_OF_MEMORY;
  if (const CUresult result = require_leave_to_allocate(); result != CUDA_SUCCESS) return result;
  ++current->allocations;
  return answer(address, reinterpret_cast<CUdeviceptr>(
                             allocations.emplace_back(size / sizeof(unsigned), ~0U).data()));
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  if (!is_at_home(stream)) return CUDA_ERROR_INVALID_CONTEXT;
  std::fill_n(reinterpret_cast<unsigned*>(to), count, value);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
