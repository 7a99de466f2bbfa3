// The part of the CUDA driver's interface that tileattn uses. There is one GPU, and every call
// has finished when it returns.
//
//   EMULATOR_CAPABILITY   80, 86 or 90 (the default)
//   EMULATOR_SEED         chooses the order of blocks and warps; read at each launch
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "api/contexts.hpp"
#include "api/image.hpp"
#include "machine/launch.hpp"
#include "machine/memory.hpp"

struct CUfunc_st {
  emulator::EntryPoint kernel;
  int shared_limit = 48 << 10;
};

struct CUgraphNode_st {
  std::function<CUresult()> run;
  unsigned blocks = 0;  ///< of a kernel
};

struct CUgraph_st {
  std::vector<CUgraphNode_st> steps;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace {

using emulator::answer;
using emulator::current_context;
using emulator::destroy;
using emulator::gpu_mutex;
using emulator::kMultiprocessors;
using emulator::require;

constexpr int kL2Bytes = 256 << 10;

thread_local emulator::Outcome last_outcome;
thread_local long bank_conflicts_so_far = 0;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : otherwise;
}

int capability() { return setting("EMULATOR_CAPABILITY", 90); }
int shared_limit() { return (capability() == 90 ? 227 : capability() == 80 ? 163 : 99) << 10; }

char* to_pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }

CUresult transfer(void* to, const void* from, std::size_t size, CUdeviceptr on_gpu) {
  const std::scoped_lock lock(gpu_mutex);
  if (!emulator::is_allocated(to_pointer(on_gpu), size)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(to, from, size);
  return CUDA_SUCCESS;
}

CUresult submit(const CUgraphNode_st& step, CUstream stream) {
  if (stream == nullptr || stream->recording == nullptr) return step.run();
  stream->recording->steps.push_back(step);
  return CUDA_SUCCESS;
}

CUresult execute(const emulator::Launch& launch) {
  const std::scoped_lock lock(gpu_mutex);
  last_outcome = emulator::run(launch);
  bank_conflicts_so_far += last_outcome.bank_conflicts;
  return last_outcome.fault ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult read_attribute(const CUlaunchAttribute& attribute, emulator::Launch& launch) {
  if (capability() < 90) return CUDA_ERROR_NOT_SUPPORTED;
  switch (attribute.id) {
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: {
      const auto [x, y, z] = attribute.value.clusterDim;
      if (x < 1 || x > 2 || y * z != 1) return CUDA_ERROR_NOT_SUPPORTED;
      launch.cluster_size = static_cast<int>(x);
      return launch.blocks % launch.cluster_size == 0 ? CUDA_SUCCESS
                                                      : CUDA_ERROR_INVALID_CLUSTER_SIZE;
    }
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
      return answer(&launch.is_dependent,
                    attribute.value.programmaticStreamSerializationAllowed != 0);
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

/// Fills in all but the arguments.
CUresult read_config(const CUlaunchConfig& config, CUfunction function, emulator::Launch& launch) {
  launch.kernel = function->kernel;
  launch.blocks = static_cast<int>(config.gridDimX);
  launch.threads = static_cast<int>(config.blockDimX);
  launch.shared_bytes = static_cast<int>(config.sharedMemBytes);
  launch.seed = static_cast<unsigned>(setting("EMULATOR_SEED", 0));
  if (config.gridDimY * config.gridDimZ * config.blockDimY * config.blockDimZ != 1) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (const CUresult result = read_attribute(attribute, launch); result != CUDA_SUCCESS) {
      return result;
    }
  }
  return require(current_context() != nullptr && launch.blocks > 0 && launch.threads > 0 &&
                 launch.threads <= launch.kernel.most_threads &&
                 launch.shared_bytes <= function->shared_limit);
}

}  // namespace

/// Of the calling thread's last launch.
extern "C" long emulator_bank_conflicts() { return last_outcome.bank_conflicts; }

/// Of all its launches.
extern "C" long emulator_bank_conflicts_so_far() { return bank_conflicts_so_far; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, 13000); }

CUresult cuGetErrorName(CUresult error, const char** name) {
  return answer(name, error == CUDA_ERROR_LAUNCH_FAILED ? "the kernel faulted" : "a refused call");
}

CUresult cuGetErrorString(CUresult error, const char** meaning) {
  const bool faulted = error == CUDA_ERROR_LAUNCH_FAILED && last_outcome.fault;
  return answer(meaning, faulted ? last_outcome.fault->c_str() : "a GPU would refuse it too");
}

CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  return require(std::snprintf(name, size, "Emulated GPU") < size);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(value, capability() / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(value, capability() % 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(value, shared_limit());
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return answer(value, shared_limit() + 1024);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(value, kMultiprocessors);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return answer(value, kL2Bytes);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* /*mode*/) { return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  const std::scoped_lock lock(gpu_mutex);
  *address = reinterpret_cast<CUdeviceptr>(emulator::allocate_global(size));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  const std::scoped_lock lock(gpu_mutex);
  return require(emulator::free_global(to_pointer(address)));
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t size) {
  return transfer(to_pointer(to), std::vector(size, value).data(), size, to);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  if (current_context() == nullptr || to % sizeof value != 0) return CUDA_ERROR_INVALID_VALUE;
  const auto fill = [=] {
    return transfer(to_pointer(to), std::vector(count, value).data(), count * sizeof value, to);
  };
  return submit({fill}, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return transfer(to_pointer(to), from, size, to);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return transfer(to, to_pointer(from), size, from);
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option* /*options*/,
                           void** /*values*/, unsigned /*count*/, CUlibraryOption* /*options*/,
                           void** /*values*/, unsigned /*count*/) {
  *library = static_cast<CUlibrary>(emulator::load_image(image));
  return *library != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuLibraryUnload(CUlibrary /*library*/) { return CUDA_SUCCESS; }

// A kernel is its own function, in every context.
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  const auto* entry = static_cast<const emulator::EntryPoint*>(dlsym(library, name));
  if (entry == nullptr) return CUDA_ERROR_NOT_FOUND;
  const std::scoped_lock lock(gpu_mutex);
  static auto& functions = *new std::deque<CUfunc_st>;
  return answer(kernel, reinterpret_cast<CUkernel>(&functions.emplace_back(CUfunc_st{*entry})));
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return answer(function, reinterpret_cast<CUfunction>(kernel));
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice /*device*/) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value > shared_limit()) return CUDA_ERROR_INVALID_VALUE;
  return answer(&reinterpret_cast<CUfunction>(kernel)->shared_limit, value);
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function,
                                      const CUlaunchConfig* config) {
  emulator::Launch launch{};
  const CUresult result = read_config(*config, function, launch);
  if (result != CUDA_SUCCESS) return result;
  return answer(clusters, current_context()->multiprocessors / launch.cluster_size);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** /*extra*/) {
  emulator::Launch launch{};
  if (const CUresult result = read_config(*config, function, launch); result != CUDA_SUCCESS) {
    return result;
  }
  const auto* arguments = static_cast<const char*>(parameters[0]);
  launch.arguments.assign(arguments, arguments + launch.kernel.argument_bytes);
  return submit({[launch] { return execute(launch); }, config->gridDimX}, config->hStream);
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return answer(stream, new CUstream_st{current_context()});
}

CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return answer(id, stream == nullptr ? 0 : stream->id);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const bool is_recording = stream != nullptr && stream->recording != nullptr;
  return answer(status,
                is_recording ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuStreamSynchronize(CUstream stream) {
  return require(current_context() != nullptr &&
                 (stream == nullptr || stream->recording == nullptr));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return answer(&stream->recording, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return answer(graph, std::exchange(stream->recording, nullptr));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return answer(executable, new CUgraphExec_st{*graph});
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  for (const auto& step : executable->steps) {
    if (const CUresult result = submit(step, stream); result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  *count = std::min(*count, graph->steps.size());
  for (size_t i = 0; i < *count; ++i) nodes[i] = &graph->steps[i];
  return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* parameters) {
  return node->blocks > 0 ? answer(&parameters->gridDimX, node->blocks) : require(false);
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable); }

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) { return answer(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventSynchronize(CUevent /*event*/) { return CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream /*stream*/) {
  return answer(&event->time, std::chrono::steady_clock::now());
}

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  const std::chrono::duration<float, std::milli> elapsed = stop->time - start->time;
  return answer(milliseconds, elapsed.count());
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
