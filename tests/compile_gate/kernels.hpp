// The kernels that the gate compiles.
#pragma once

#include <string>
#include <vector>

#include "runtime/compiler.hpp"
#include "runtime/gpu.hpp"

namespace tileattn::compile_gate {

struct GatedKernel {
  runtime::Gpu gpu;
  std::string config;  ///< its short form, and its features; the key of its budget
  runtime::KernelSource source;
  int shared_bytes = 0;

  [[nodiscard]] std::string architecture() const {
    return runtime::architecture_of(gpu.capability);
  }
};

/// Each architecture's default configs in at least one dtype, a sample of the other variants for
/// sm_90a and an older architecture, and the backward, decode, merge and append kernels, which
/// take turns at the architectures.
std::vector<GatedKernel> default_kernels();

}  // namespace tileattn::compile_gate
