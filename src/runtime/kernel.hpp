#pragma once

#include <cstdint>

#include "runtime/card.hpp"
#include "runtime/compiler.hpp"

// The driver's opaque types, named here so that launchers need not include cuda.h.
struct CUctx_st;
struct CUfunc_st;

namespace tileattn::runtime {

/// What only cards from capability 9.0 on can do.
struct LaunchOptions {
  int cluster = 1;  ///< blocks in a cluster: 1, or 2 if the kernel has resident_pairs()
  /// The kernel waits for the stream's earlier work by itself, and so may start before that ends.
  bool starts_early = false;
};

/// A kernel loaded on one card, where it stays until the process ends.
class Kernel {
 public:
  /// Takes the cubin from the disk cache, or compiles and stores it.
  Kernel(const Card& card, const KernelSource& source, int threads, int shared_bytes);

  /// Queues `ctas` thread blocks. `arguments` points to the kernel's one parameter.
  /// The calling thread's current context is the same afterwards.
  void launch(unsigned ctas, const void* arguments, void* stream, LaunchOptions options = {}) const;

  /// Queues the zeroing of a counter that the next launch uses.
  void clear(std::uint32_t* counter, void* stream) const;

  /// How many clusters of two blocks the card runs at once. 0 if it has no clusters.
  [[nodiscard]] int resident_pairs() const { return resident_pairs_; }

  [[nodiscard]] CUctx_st* context() const { return context_; }

 private:
  CUctx_st* context_ = nullptr;
  CUfunc_st* function_ = nullptr;
  int threads_;
  int shared_bytes_;
  int resident_pairs_ = 0;
  bool may_start_early_ = false;
};

}  // namespace tileattn::runtime
