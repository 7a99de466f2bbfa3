// What the environment variables ask for. Each is read once.
#pragma once

#include <string_view>

#include "cpu/instruction_sets.hpp"

namespace tileattn::cpu {

inline constexpr int kMaxThreads = 1024;

/// The kernels in use: "baseline", "avx2", "avx512" or "neon".
/// Throws an Error if TILEATTN_CPU_ISA names ones that this machine cannot run.
std::string_view instruction_set();

/// Those of instruction_set().
const Kernel& chosen_kernel();

/// The most threads that a call uses, the caller's included.
/// Throws an Error if TILEATTN_NUM_THREADS is not a positive number.
int thread_count();

// The rules behind those, given the variables' values. An unset one is an empty string.

/// The instruction set that TILEATTN_CPU_ISA names, else the fastest one here.
const InstructionSet& choose_instruction_set(std::string_view tileattn_cpu_isa);

/// TILEATTN_NUM_THREADS, else OMP_NUM_THREADS, else the cores that this thread may run on.
/// A bad value is an Error in the first; the second belongs to others, so there it is ignored.
int choose_thread_count(std::string_view tileattn_num_threads, std::string_view omp_num_threads);

}  // namespace tileattn::cpu
