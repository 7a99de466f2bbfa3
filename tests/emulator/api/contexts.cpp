// Contexts: the primary one, green ones with some of its SMs, and a caller's own. All share memory.
#include "api/contexts.hpp"

#include <algorithm>

struct CUgreenCtx_st : CUctx_st {};

namespace {

using emulator::answer;
using emulator::destroy;
using emulator::kMultiprocessors;
using emulator::require;

CUctx_st primary{kMultiprocessors};
thread_local CUcontext current = nullptr;

CUresult describe_sms(CUdevResource* resource, unsigned count) {
  *resource = {};
  resource->type = CU_DEV_RESOURCE_TYPE_SM;
  return answer(&resource->sm.smCount, count);
}

}  // namespace

CUcontext emulator::current_context() { return current; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  return answer(context, &primary);
}

extern "C" CUresult cuCtxCreate_v2(CUcontext* context, unsigned /*flags*/, CUdevice /*device*/) {
  current = new CUctx_st{kMultiprocessors};
  return answer(context, current);
}

CUresult cuCtxDestroy(CUcontext context) {
  if (current == context) current = nullptr;
  return destroy(context);
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { return answer(&current, context); }
CUresult cuCtxSynchronize() { return require(current != nullptr); }
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) { return answer(id, context->id); }

CUresult cuCtxGetDevice(CUdevice* device) {
  return current != nullptr ? answer(device, 0) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetDevResource(CUcontext context, CUdevResource* sms, CUdevResourceType /*type*/) {
  return describe_sms(sms, context->multiprocessors);
}

CUresult cuDeviceGetDevResource(CUdevice /*device*/, CUdevResource* sms,
                                CUdevResourceType /*type*/) {
  return describe_sms(sms, kMultiprocessors);
}

CUresult cuDevSmResourceSplitByCount(CUdevResource* part, unsigned* parts,
                                     const CUdevResource* whole, CUdevResource* /*rest*/,
                                     unsigned /*flags*/, unsigned fewest) {
  if (*parts != 1 || fewest > whole->sm.smCount) return CUDA_ERROR_INVALID_VALUE;
  return describe_sms(part, std::max(fewest + fewest % 2, 2U));
}

// The descriptor is the resource itself.
CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* descriptor, CUdevResource* sms,
                                   unsigned /*count*/) {
  return answer(descriptor, reinterpret_cast<CUdevResourceDesc>(sms));
}

CUresult cuGreenCtxCreate(CUgreenCtx* green, CUdevResourceDesc descriptor, CUdevice /*device*/,
                          unsigned flags) {
  if (flags != CU_GREEN_CTX_DEFAULT_STREAM) return CUDA_ERROR_INVALID_VALUE;
  const auto sms = static_cast<int>(reinterpret_cast<CUdevResource*>(descriptor)->sm.smCount);
  return answer(green, new CUgreenCtx_st{{sms}});
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) { return destroy(green); }
CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) { return answer(context, green); }

CUresult cuGreenCtxStreamCreate(CUstream* stream, CUgreenCtx green, unsigned flags,
                                int /*priority*/) {
  return flags == CU_STREAM_NON_BLOCKING ? answer(stream, new CUstream_st{green}) : require(false);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return answer(context, stream->context);
}

// Only CUDA 12's drivers need it.
CUresult cuStreamGetGreenCtx(CUstream /*stream*/, CUgreenCtx* /*green*/) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
