// What the backward kernels of all families share: the table of RowStats, and what fills it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backward_problem.hpp"
#include "cuda/backward/backward_kernel.hpp"

namespace tileattn::cuda {

std::int64_t stats_records(const Problem& problem);
std::int64_t stats_bytes(const Problem& problem);

/// `stats` has stats_bytes(). With `end_with_sequence`, the record that is not full is a
/// sequence's first.
device::BackwardProblem backward_problem(const BackwardProblem& problem,
                                         const device::DkvSplits& splits, std::byte* stats,
                                         bool end_with_sequence = false);

BackwardKernel preparing_kernel(const Problem& problem);

/// Queues that kernel. `counters` are as in its arguments.
void prepare_backward(const BackwardProblem& problem, const device::BackwardProblem& on_device,
                      std::uint32_t* counters, const runtime::Gpu& gpu, void* stream);

}  // namespace tileattn::cuda
