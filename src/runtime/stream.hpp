#pragma once

#include <cstdint>
#include <mutex>
#include <optional>

#include "runtime/gpu.hpp"

// The driver's opaque type, named here so that launchers need not include cuda.h.
struct CUctx_st;

namespace tileattn::runtime {

/// One of the driver's contexts: a GPU's primary one, a green one, or one that the caller created.
/// Its address identifies it for good, whereas a destroyed context's handle may be used again.
struct Context {
  CUctx_st* handle;
  Gpu gpu;  ///< with the SMs that the context may use
};

/// Makes a context current for a scope. Usually it already is, and this costs one query.
class ContextScope {
 public:
  explicit ContextScope(CUctx_st* wanted);
  explicit ContextScope(const Context& wanted) : ContextScope(wanted.handle) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  CUctx_st* previous_ = nullptr;
  bool switched_ = false;
};

/// A counter that is 0 when the next kernel starts, and that the kernel must leave so. A call's
/// kernels may overlap, so no other thread's may come between them while this lives.
struct CounterLease {
  std::uint32_t* address = nullptr;
  std::unique_lock<std::mutex> lock = {};
};

/// A caller's stream. Its context is current on this thread for as long as the object lives.
class Stream {
 public:
  explicit Stream(int gpu_index, void* handle = nullptr);

  [[nodiscard]] void* handle() const { return handle_; }
  [[nodiscard]] const Context& context() const { return context_; }

  /// The GPU as this stream sees it: a green context has only some SMs, and some may be reserved.
  [[nodiscard]] const Gpu& gpu() const { return lessened_ ? *lessened_ : context_.gpu; }

  /// The stream's own. A graph may run on any stream, so each captured call gets a new one.
  [[nodiscard]] CounterLease counter() const;

 private:
  void* handle_;
  const Context& context_;
  ContextScope current_;
  std::optional<Gpu> lessened_;
};

/// For all Streams that are made from now on.
void set_reserved_sms(int count);

/// Whether the stream's work goes into a graph, which may then run on any stream.
bool is_recording(void* stream);

}  // namespace tileattn::runtime
