// Which decode kernel a problem gets, and which kernel combines its pieces.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "device/shared/decode_arguments.hpp"
#include "runtime/compiler.hpp"
#include "runtime/gpu.hpp"
#include "runtime/kernel.hpp"

namespace tileattn::cuda {

/// A request with more queries is left to a forward kernel. It does not depend on the batch.
int most_decoded(const Problem& problem);

device::DecodeConfig decode_config(const Problem& problem);

int blocks_per_sm(const device::DecodeConfig& config, const runtime::Gpu& gpu);

/// Each is loaded on first use.
const runtime::Kernel& decode_kernel(const Problem& problem, const runtime::Gpu& gpu);
const runtime::Kernel& combining_kernel(const Problem& problem, const runtime::Gpu& gpu);

/// Of both, for any size of group, with and without batch invariance.
std::vector<runtime::KernelSource> decode_sources(Problem problem);

}  // namespace tileattn::cuda
