#include "runtime/context.hpp"

#include <map>
#include <mutex>
#include <utility>

namespace tileattn::runtime {
namespace {

#if CUDA_VERSION >= 12040

struct GreenDriver {
  const SharedLibrary& library;

  TILEATTN_IMPORT(cuStreamGetGreenCtx);
  TILEATTN_IMPORT(cuCtxFromGreenCtx);
  TILEATTN_IMPORT(cuCtxGetDevResource);
};

CUresult get_green_context(CUstream stream, CUcontext* handle) {
  CUgreenCtx green = nullptr;
  const CUresult result = imported<GreenDriver>().cuStreamGetGreenCtx(stream, &green);
  return result == CUDA_SUCCESS ? imported<GreenDriver>().cuCtxFromGreenCtx(handle, green) : result;
}

int sms_of(CUcontext handle, const Gpu& whole) {
  CUdevResource resource{};
  const bool is_known = driver().version() >= 12040 &&
                        imported<GreenDriver>().cuCtxGetDevResource(
                            handle, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  const auto sms = static_cast<int>(resource.sm.smCount);
  return is_known && sms > 0 && sms < whole.sm_count ? sms : whole.sm_count;
}

#else  // these headers have no green contexts

CUresult get_green_context(CUstream /*stream*/, CUcontext* /*handle*/) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

int sms_of(CUcontext /*handle*/, const Gpu& whole) { return whole.sm_count; }

#endif

Context describe_context(const Driver& cuda, CUcontext handle) {
  const RelaxedCaptureScope relaxed(cuda);
  const ContextScope current(handle);
  CUdevice device = 0;
  cuda.check(cuda.cuCtxGetDevice(&device), "find the GPU of a context");
  Context context{.handle = handle, .gpu = gpu_of_device(device)};
  context.gpu.sm_count = sms_of(handle, context.gpu);
  return context;
}

const Context& identify(const Driver& cuda, CUcontext handle) {
  using Key = std::pair<CUcontext, unsigned long long>;
  Key key(handle, 0);
  cuda.check(cuda.cuCtxGetId(handle, &key.second), "identify the call's context");

  thread_local const std::pair<const Key, Context>* last = nullptr;
  if (last == nullptr || last->first != key) {
    static std::mutex mutex;
    // Never destroyed: other threads may still be calling while the process exits.
    static auto& contexts = *new std::map<Key, Context>;
    const std::scoped_lock lock(mutex);
    auto found = contexts.find(key);
    if (found == contexts.end())
      found = contexts.emplace(key, describe_context(cuda, handle)).first;
    last = &*found;
  }
  return last->second;
}

/// The context that the CUDA runtime uses. It is retained once, and never released.
CUcontext primary_handle(const Driver& cuda, const Gpu& gpu) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, CUcontext>;
  const std::scoped_lock lock(mutex);
  CUcontext& handle = handles[gpu.index];
  if (handle == nullptr) {
    const RelaxedCaptureScope relaxed(cuda);
    CUdevice device = 0;
    cuda.check(cuda.cuDeviceGet(&device, gpu.index), "find GPU ", gpu.index);
    cuda.check(cuda.cuDevicePrimaryCtxRetain(&handle, device), "open GPU ", gpu.index);
  }
  return handle;
}

CUcontext handle_of(const Driver& cuda, CUstream stream) {
  CUcontext handle = nullptr;
  CUresult result = cuda.cuStreamGetCtx(stream, &handle);
  // CUDA 12's drivers answer so for a green context's stream.
  if (result == CUDA_ERROR_NOT_SUPPORTED) result = get_green_context(stream, &handle);
  cuda.check(result, "find the stream's context");
  return handle;
}

bool is_default_stream(CUstream stream) {
  // NOLINTNEXTLINE(*-no-int-to-ptr)
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

}  // namespace

const Context& context_of(int gpu_index, void* stream) {
  const Gpu& whole = gpu(gpu_index);
  const Driver& cuda = driver();
  if (auto* const given = static_cast<CUstream>(stream); !is_default_stream(given)) {
    const Context& context = identify(cuda, handle_of(cuda, given));
    if (context.gpu.index != gpu_index) {
      refuse("the stream belongs to CUDA device ", context.gpu.index,
             ", but the tensors are on device ", gpu_index);
    }
    return context;
  }
  CUcontext current = nullptr;
  cuda.check(cuda.cuCtxGetCurrent(&current), "report the current context");
  if (current != nullptr) {
    if (const Context& context = identify(cuda, current); context.gpu.index == gpu_index) {
      return context;
    }
  }
  return identify(cuda, primary_handle(cuda, whole));
}

}  // namespace tileattn::runtime
