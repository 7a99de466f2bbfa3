#include "runtime/stream.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "runtime/context.hpp"

namespace tileattn::runtime {
namespace {

/// Nothing says when a stream is destroyed, so its counter is never freed.
constexpr std::size_t kMostCounters = 1024;

struct StreamDriver {
  const SharedLibrary& library;

  TILEATTN_IMPORT(cuStreamIsCapturing);
  TILEATTN_IMPORT(cuStreamGetId);
  TILEATTN_IMPORT(cuMemAlloc);
};

std::uint32_t* new_counter(const Stream& stream) {
  const RelaxedCaptureScope relaxed(driver());
  CUdeviceptr address = 0;
  if (imported<StreamDriver>().cuMemAlloc(&address, sizeof(std::uint32_t)) != CUDA_SUCCESS) {
    return nullptr;
  }
  auto* const counter = reinterpret_cast<std::uint32_t*>(address);  // NOLINT(*-no-int-to-ptr)
  stream.clear(counter);
  return counter;
}

}  // namespace

bool is_recording(void* stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result =
      imported<StreamDriver>().cuStreamIsCapturing(static_cast<CUstream>(stream), &status);
  return result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

ContextScope::ContextScope(CUcontext wanted) {
  const Driver& cuda = driver();
  cuda.check(cuda.cuCtxGetCurrent(&previous_), "report the current context");
  switched_ = previous_ != wanted;
  if (switched_) cuda.check(cuda.cuCtxSetCurrent(wanted), "switch to the stream's context");
}

ContextScope::~ContextScope() {
  if (switched_)
    driver().cuCtxSetCurrent(previous_);  // null leaves the thread with none, as before
}

Stream::Stream(int gpu_index, void* handle)
    : handle_(handle), context_(context_of(gpu_index, handle)), current_(context_) {}

void Stream::clear(std::uint32_t* counter) const {
  const Driver& cuda = driver();
  cuda.check(cuda.cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(counter), 0, 1,
                                   static_cast<CUstream>(handle_)),
             "clear the workspace");
}

std::uint32_t* Stream::counter() const {
  unsigned long long id = 0;  // unlike a handle, it is never used again
  if (is_recording(handle_) ||
      imported<StreamDriver>().cuStreamGetId(static_cast<CUstream>(handle_), &id) != CUDA_SUCCESS) {
    return nullptr;
  }

  static std::mutex mutex;
  static auto& counters =
      *new std::map<std::pair<const Context*, unsigned long long>, std::uint32_t*>;
  const std::scoped_lock lock(mutex);
  const std::pair key(&context_, id);
  if (const auto found = counters.find(key); found != counters.end()) return found->second;
  if (counters.size() == kMostCounters) return nullptr;
  return counters.emplace(key, new_counter(*this)).first->second;
}

}  // namespace tileattn::runtime
