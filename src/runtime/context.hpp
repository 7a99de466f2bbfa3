#pragma once

#include "runtime/card.hpp"
#include "runtime/driver.hpp"

namespace tileattn::runtime {

/// The context that the CUDA runtime uses, and so every framework. It is never released.
inline CUcontext retain_primary_context(const Driver& cuda, const Card& card) {
  CUdevice device = 0;
  cuda.check(cuda.cuDeviceGet(&device, card.index), "find card ", card.index);
  CUcontext context = nullptr;
  cuda.check(cuda.cuDevicePrimaryCtxRetain(&context, device), "open card ", card.index);
  return context;
}

/// Makes a context current for a scope. Usually it already is, and this costs one query.
class ContextScope {
 public:
  ContextScope(const Driver& cuda, CUcontext wanted) : cuda_(cuda) {
    cuda_.check(cuda_.cuCtxGetCurrent(&previous_), "report the current context");
    switched_ = previous_ != wanted;
    if (switched_) cuda_.check(cuda_.cuCtxSetCurrent(wanted), "switch to the tensors' device");
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (switched_) cuda_.cuCtxSetCurrent(previous_);  // null leaves the thread with none, as before
  }

 private:
  const Driver& cuda_;
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

/// While any thread captures a graph, the driver forbids calls that may allocate, and fails the
/// capture if one is made. What is no part of the graph asks to be exempt.
class RelaxedCaptureScope {
 public:
  explicit RelaxedCaptureScope(const Driver& cuda) : cuda_(cuda) {
    cuda_.check(cuda_.cuThreadExchangeStreamCaptureMode(&mode_), "relax the graph capture mode");
  }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { cuda_.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Driver& cuda_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace tileattn::runtime
