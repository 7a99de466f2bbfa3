#include "runtime/stream.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/context.hpp"

namespace tileattn::runtime {
namespace {

struct StreamDriver {
  const SharedLibrary& library;

  TILEATTN_IMPORT(cuStreamIsCapturing);
  TILEATTN_IMPORT(cuStreamGetId);
  TILEATTN_IMPORT(cuStreamCreate);
  TILEATTN_IMPORT(cuStreamDestroy);
  TILEATTN_IMPORT(cuStreamSynchronize);
  TILEATTN_IMPORT(cuMemAlloc);
};

struct StreamCounter {
  std::uint32_t* address = nullptr;
  std::mutex mutex;
};

/// A context's counters. Nothing says when a stream or a graph is destroyed, so none is ever freed.
class Counters {
 public:
  std::uint32_t* fresh() {
    if (left_ == 0) allocate();
    return chunk_ + --left_;
  }

  StreamCounter& of_stream(unsigned long long id) {
    StreamCounter& counter = of_streams_[id];
    if (counter.address == nullptr) counter.address = fresh();
    return counter;
  }

 private:
  static constexpr std::size_t kChunkCounters = 16384;

  /// The zeroing has a stream of its own, because the caller's may be under capture.
  void allocate() {
    const RelaxedCaptureScope relaxed(driver());
    const auto& cuda = imported<StreamDriver>();
    const auto check = [](CUresult result) { driver().check(result, "set up tile counters"); };
    CUdeviceptr address = 0;
    check(cuda.cuMemAlloc(&address, kChunkCounters * sizeof(std::uint32_t)));
    CUstream stream = nullptr;
    check(cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    const std::unique_ptr<CUstream_st, CUresult (*)(CUstream)> owned(stream, cuda.cuStreamDestroy);
    check(driver().cuMemsetD32Async(address, 0, kChunkCounters, stream));
    check(cuda.cuStreamSynchronize(stream));
    chunk_ = reinterpret_cast<std::uint32_t*>(address);  // NOLINT(*-no-int-to-ptr)
    left_ = kChunkCounters;
  }

  std::uint32_t* chunk_ = nullptr;
  std::size_t left_ = 0;
  std::map<unsigned long long, StreamCounter> of_streams_;
};

std::atomic<int> reserved_sms = 0;

}  // namespace

void set_reserved_sms(int count) { reserved_sms = count; }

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
    : handle_(handle), context_(context_of(gpu_index, handle)), current_(context_) {
  constexpr int kFewestSms = 2;  // for a cluster
  const int all = context_.gpu.sm_count;
  if (const int left = std::max(all - reserved_sms.load(), kFewestSms); left < all)
    lessened_.emplace(context_.gpu).sm_count = left;
}

CounterLease Stream::counter() const {
  unsigned long long id = 0;  // unlike a handle, it is never used again
  const bool is_captured = is_recording(handle_);
  if (!is_captured) {
    driver().check(imported<StreamDriver>().cuStreamGetId(static_cast<CUstream>(handle_), &id),
                   "identify the stream");
  }

  static std::mutex mutex;
  static auto& of_contexts = *new std::map<const Context*, Counters>;
  std::unique_lock lock(mutex);
  Counters& counters = of_contexts[&context_];
  if (is_captured) return {counters.fresh()};
  StreamCounter& own = counters.of_stream(id);
  lock.unlock();  // a launch can block, which must not hold up other streams
  return {own.address, std::unique_lock(own.mutex)};
}

}  // namespace tileattn::runtime
