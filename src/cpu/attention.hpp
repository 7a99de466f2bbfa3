#pragma once

#include <string_view>

#include "core/problem.hpp"

namespace tileattn::cpu {

struct Kernel;

/// Runs a non-empty problem on the CPU and returns when it is done.
void attention(const Problem& problem);

/// The same, with the caller's choices in place of the environment's.
void attention(const Problem& problem, const Kernel& kernel, int max_threads);

/// Those of instruction_set().
const Kernel& chosen_kernel();

/// The kernels in use: "baseline", "avx2", "avx512" or "neon".
/// Throws an Error if TILEATTN_CPU_ISA names ones that this machine cannot run.
std::string_view instruction_set();

/// The most threads that a call uses, the caller's included.
/// Throws an Error if TILEATTN_NUM_THREADS is not a positive number.
int thread_count();

}  // namespace tileattn::cpu
