#pragma once

#include <string_view>

#include "device/shared/backward_arguments.hpp"
#include "runtime/kernel.hpp"

namespace tileattn::cuda {

/// One of the kernels that a backward call launches.
struct BackwardKernel {
  std::string_view name;  ///< of its file in device/kernels; its type has that name in CamelCase
  device::BackwardConfig config;
  device::Variant variant;
  int threads;
  int shared_bytes;

  friend bool operator==(const BackwardKernel&, const BackwardKernel&) = default;

  [[nodiscard]] runtime::KernelSource source() const;

  /// Loaded on first use.
  [[nodiscard]] const runtime::Kernel& on(const runtime::Gpu& gpu) const;
};

}  // namespace tileattn::cuda
