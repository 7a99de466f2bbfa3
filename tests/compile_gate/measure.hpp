#pragma once

#include <string>
#include <vector>

#include "kernels.hpp"
#include "runtime/compiler.hpp"

namespace tileattn::compile_gate {

struct Measurement {
  GatedKernel kernel;
  runtime::Resources resources;
};

/// The NVRTC that this process uses, such as "NVRTC 13.0".
std::string compiler_name();

/// Compiles on every core, through a cubin cache in the build tree. Throws if a kernel fails.
std::vector<Measurement> measure(const std::vector<GatedKernel>& kernels);

}  // namespace tileattn::compile_gate
