#pragma once

#include <vector>

#include "cuda/common/kernel_spec.hpp"
#include "tileattn/precompile.hpp"

namespace tileattn::cuda {

/// Every kernel that a call within the filters and features can get on the GPU, each once. Throws
/// if a filter is impossible, or leaves nothing of a config that was named.
std::vector<KernelSpec> reachable_kernels(const runtime::Gpu& gpu,
                                          const PrecompileOptions& filters);

/// The largest head dim of values and of gradients on the GPU. Where that is 512, keys may have
/// 576.
int widest_head_on(const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
