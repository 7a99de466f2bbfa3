#include "runtime/stream_counter.hpp"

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

std::uint32_t* new_counter(void* stream, const Kernel& user) {
  const RelaxedCaptureScope relaxed(driver());
  CUdeviceptr address = 0;
  if (imported<StreamDriver>().cuMemAlloc(&address, sizeof(std::uint32_t)) != CUDA_SUCCESS) {
    return nullptr;
  }
  auto* const counter = reinterpret_cast<std::uint32_t*>(address);  // NOLINT(*-no-int-to-ptr)
  user.clear(counter, stream);
  return counter;
}

}  // namespace

bool is_recording(void* stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result =
      imported<StreamDriver>().cuStreamIsCapturing(static_cast<CUstream>(stream), &status);
  return result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::uint32_t* counter_of(void* stream, const Kernel& user) {
  const Context& context = context_of(user.gpu_index(), stream);
  const ContextScope current(context);
  unsigned long long id = 0;  // unlike a handle, it is never used again
  if (is_recording(stream) ||
      imported<StreamDriver>().cuStreamGetId(static_cast<CUstream>(stream), &id) != CUDA_SUCCESS) {
    return nullptr;
  }

  static std::mutex mutex;
  static auto& counters =
      *new std::map<std::pair<const Context*, unsigned long long>, std::uint32_t*>;
  const std::scoped_lock lock(mutex);
  const std::pair key(&context, id);
  if (const auto found = counters.find(key); found != counters.end()) return found->second;
  if (counters.size() == kMostCounters) return nullptr;
  return counters.emplace(key, new_counter(stream, user)).first->second;
}

}  // namespace tileattn::runtime
