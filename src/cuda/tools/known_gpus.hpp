// GPUs that can be compiled for and reasoned about without having one.
#pragma once

#include <span>
#include <string_view>

#include "runtime/gpu.hpp"

namespace tileattn::cuda {

/// A typical product of each supported architecture, oldest first.
std::span<const runtime::Gpu> known_gpus();

/// By architecture ("sm_90a", "sm90", "9.0") or product ("H100", "rtx-4090", "NVIDIA A100"), in any
/// case. Throws, listing the known GPUs, if there is no such one.
const runtime::Gpu& known_gpu(std::string_view name);

}  // namespace tileattn::cuda
