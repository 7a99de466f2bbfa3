#pragma once

#include "core/problem.hpp"
#include "device/shared/ampere_backward_rules.hpp"
#include "runtime/gpu.hpp"

namespace tileattn::cuda {

/// Throws if the GPU has too little shared memory for the problem's heads.
device::BackwardConfig ampere_backward_config(const Problem& problem, device::Variant variant,
                                              device::ampere::Kept kept, const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
