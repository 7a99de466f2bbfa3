#pragma once

#include "runtime/driver.hpp"
#include "runtime/stream.hpp"

namespace tileattn::runtime {

/// Where work on that GPU and stream belongs: in the stream's context. A default stream is that of
/// the thread's current context, or of the primary one if none of this GPU's is current.
const Context& context_of(int gpu_index, void* stream = nullptr);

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
