// Few KV heads and few keys make too few tiles of keys to fill a GPU. The work on each KV head is
// then cut into shares, whose dK and dV go to the workspace as those of heads of their own.
#pragma once

#include <cstddef>

#include "core/backward_problem.hpp"
#include "device/shared/backward_arguments.hpp"
#include "runtime/gpu.hpp"

namespace tileattn::cuda {

device::DkvSplits key_shares(const Problem& problem, const runtime::Gpu& gpu);

/// 0 for a single share. Else it is bounded by the GPU's size, since there are few tiles.
std::size_t bytes_of_shares(const Problem& problem, const device::DkvSplits& splits);

/// The problem that the kernels see: its d_k and d_v are the shares', which take the start of its
/// workspace.
BackwardProblem writing_shares(BackwardProblem problem, const device::DkvSplits& splits);

}  // namespace tileattn::cuda
