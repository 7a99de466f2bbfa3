// Which build of the SIMD kernels runs, and on how many threads. The environment is read once.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/problem.hpp"

namespace tileattn::cpu {

class Claim;
class GradientSums;
class Schedule;

/// One build of the kernels.
struct InstructionSet {
  std::string_view name;  ///< "baseline", "avx2", "avx512", "amx" or "neon"

  /// The query rows that advance together. Tasks are cut at multiples of it.
  int panel_rows;

  int max_task_rows;
  int max_backward_task_rows;

  /// If this is set, `forward` and `backward` take only problems whose `dtype` is bf16.
  const InstructionSet* for_other_dtypes = nullptr;

  /// Computes tasks until the schedule has none left. Threads may share the schedule.
  void (*forward)(const Problem& problem, Schedule& schedule);

  /// Likewise, with a claim for each thread. Sums are null for a gradient that is not wanted.
  void (*backward)(const BackwardProblem& problem, Claim& claim, GradientSums* d_bias,
                   GradientSums* d_sinks);

  /// Rounds `count` numbers to `dtype`, and writes them `stride` elements apart.
  void (*narrow)(const float* from, std::int64_t count, DType dtype, void* to, std::int64_t stride);

  /// Converts `count` contiguous elements of `dtype` to fp32.
  void (*widen)(const void* from, std::int64_t count, DType dtype, float* to);
};

/// The build whose `forward` and `backward` compute `dtype` for that instruction set.
InstructionSet kernels_for(const InstructionSet& isa, DType dtype);

/// The instruction sets that this machine can run, from "baseline" up to the fastest.
/// If the CPU has AMX, this asks Linux to let the process use it.
std::vector<const InstructionSet*> supported_instruction_sets();

/// The one in use. Throws an Error if TILEATTN_CPU_ISA names one that this machine cannot run.
const InstructionSet& instruction_set();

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
