#pragma once

#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"

namespace tileattn::runtime {

/// One of the driver's contexts: a GPU's primary one, a green one, or one that the caller created.
/// Its address identifies it for good, whereas a destroyed context's handle may be used again.
struct Context {
  CUcontext handle;
  Gpu gpu;  ///< with the SMs that the context may use
};

/// Where work on that GPU and stream belongs: in the stream's context. A default stream is that of
/// the thread's current context, or of the primary one if none of this GPU's is current.
const Context& context_of(int gpu_index, void* stream = nullptr);

/// Makes a context current for a scope. Usually it already is, and this costs one query.
class ContextScope {
 public:
  explicit ContextScope(CUcontext wanted) {
    cuda_.check(cuda_.cuCtxGetCurrent(&previous_), "report the current context");
    switched_ = previous_ != wanted;
    if (switched_) cuda_.check(cuda_.cuCtxSetCurrent(wanted), "switch to the stream's context");
  }
  explicit ContextScope(const Context& wanted) : ContextScope(wanted.handle) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (switched_) cuda_.cuCtxSetCurrent(previous_);  // null leaves the thread with none, as before
  }

 private:
  const Driver& cuda_ = driver();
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
