// From a config and a variant to a kernel, for every family.
#pragma once

#include "core/problem.hpp"
#include "device/shared/variant.hpp"
#include "runtime/kernel.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

runtime::KernelSource forward_source(const Config& config, device::Variant variant);

/// From memory, else the disk cache, else the compiler. Throws if the GPU cannot run the config.
const runtime::Kernel& forward_kernel(const Problem& problem, const Config& config,
                                      const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
