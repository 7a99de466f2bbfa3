#pragma once

#include <vector>

#include "runtime/compiler.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/precompile.hpp"

namespace tileattn::cuda {

/// Every kernel that a call within the filters and features can get on the GPU, each once. Throws
/// if a filter is impossible, or leaves nothing of a config that was named.
std::vector<runtime::KernelSource> reachable_kernels(const runtime::Gpu& gpu,
                                                     const PrecompileOptions& filters);

}  // namespace tileattn::cuda
