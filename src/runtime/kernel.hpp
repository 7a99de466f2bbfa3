#pragma once

#include <cstddef>
#include <span>

#include "runtime/compiler.hpp"
#include "runtime/stream.hpp"

// The driver's opaque type, named here so that launchers need not include cuda.h.
struct CUkern_st;

namespace tileattn::runtime {

/// What only GPUs from capability 9.0 on can do.
struct LaunchOptions {
  int cluster = 1;  ///< blocks in a cluster: 1, or 2 if the kernel has resident_pairs()
  /// Programmatic dependent launch: the kernel waits for the stream's earlier work by itself.
  bool is_dependent = false;
};

/// A kernel for one GPU. It serves in all of that GPU's contexts, until the process ends.
class Kernel {
 public:
  /// Takes the cubin from the disk cache, or compiles and stores it. Kernels that agree on how
  /// an SM divides its memory can overlap, so all prefer shared memory unless one `needs_l1`.
  Kernel(const Gpu& gpu, const KernelSource& source, int threads, int shared_bytes,
         bool needs_l1 = false);

  /// Queues `ctas` thread blocks. `arguments` points to the kernel's one parameter.
  void launch(unsigned ctas, const void* arguments, const Stream& stream,
              LaunchOptions options = {}) const;

  template <class Arguments>
  void launch(unsigned ctas, const Arguments* arguments, const Stream& stream,
              LaunchOptions options = {}) const {
    if (trailer_.empty()) return launch(ctas, static_cast<const void*>(arguments), stream, options);
    launch_with_trailer(ctas, std::as_bytes(std::span(arguments, 1)), stream, options);
  }

  /// The same kernel, whose parameter is a launch's arguments followed by these bytes. It refers to
  /// them.
  [[nodiscard]] Kernel followed_by(std::span<const std::byte> trailer) const {
    Kernel copy = *this;
    copy.trailer_ = trailer;
    return copy;
  }

  /// How many clusters of two blocks run at once on that stream, a block to an SM. 0 if its
  /// context has no clusters.
  [[nodiscard]] int resident_pairs(const Stream& stream) const;

 private:
  void launch_with_trailer(unsigned ctas, std::span<const std::byte> arguments,
                           const Stream& stream, LaunchOptions options) const;

  CUkern_st* kernel_ = nullptr;
  std::span<const std::byte> trailer_;
  int threads_;
  int shared_bytes_;
  bool may_be_dependent_ = false;
};

}  // namespace tileattn::runtime
