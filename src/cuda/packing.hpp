// Kernels look for the end of a packed batch, where its offsets first fall. In a large batch, one
// kernel does that for all the others.
#pragma once

#include "core/problem.hpp"
#include "runtime/compiler.hpp"
#include "runtime/gpu.hpp"

namespace tileattn::cuda {

bool is_worth_counting(const Problem& problem);

/// If that is so and there is a workspace, queues the count into its second word.
void count_sequences(Problem& problem, const runtime::Gpu& gpu, void* stream);

runtime::KernelSource counting_source();

}  // namespace tileattn::cuda
