#include "cpu/dispatch.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <optional>
#include <string>

#include "util/text.hpp"
#include "util/threads.hpp"

namespace tileattn::cpu {

namespace baseline {
extern const InstructionSet kKernels;
}
namespace avx2 {
extern const InstructionSet kKernels;
}
namespace avx512 {
extern const InstructionSet kKernels;
}
namespace neon {
extern const InstructionSet kKernels;
}

namespace {

#ifdef __x86_64__
// Not every compiler's __builtin_cpu_supports knows F16C.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

constexpr int kMaxThreads = 1024;

std::optional<int> parse_thread_count(std::string_view text) {
  const std::optional<int> count = parse_int(trimmed(text));
  return count >= 1 && count <= kMaxThreads ? count : std::nullopt;
}

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets{&baseline::kKernels};
#if defined(__x86_64__)
  __builtin_cpu_init();  // we may be called from a static initialiser
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    sets.push_back(&avx2::kKernels);
    if (__builtin_cpu_supports("avx512f")) sets.push_back(&avx512::kKernels);
  }
#elif defined(__aarch64__)
  sets.push_back(&neon::kKernels);
#endif
  return sets;
}

const InstructionSet& choose_instruction_set(std::string_view tileattn_cpu_isa) {
  const auto sets = supported_instruction_sets();
  const std::string_view wanted = trimmed(tileattn_cpu_isa);
  if (wanted.empty()) return *sets.back();

  std::string names;
  for (const InstructionSet* set : sets) {
    if (lower_case(wanted) == set->name) return *set;
    names.append(names.empty() ? "" : ", ").append(set->name);
  }
  refuse("TILEATTN_CPU_ISA is \"", tileattn_cpu_isa, "\", but this machine runs only ", names,
         "; unset it to get the fastest");
}

int choose_thread_count(std::string_view tileattn_num_threads, std::string_view omp_num_threads) {
  if (!trimmed(tileattn_num_threads).empty()) {
    if (const auto count = parse_thread_count(tileattn_num_threads)) return *count;
    refuse("TILEATTN_NUM_THREADS is \"", tileattn_num_threads,
           "\", but must be a whole number from 1 to ", kMaxThreads);
  }
  // OpenMP takes a list, with one count for each level of nesting.
  const std::string_view outermost = omp_num_threads.substr(0, omp_num_threads.find(','));
  if (const auto count = parse_thread_count(outermost)) return *count;
  return std::clamp(available_cores(), 1, kMaxThreads);
}

// Settings are cached in atomics, because a fork could leave the guard of a local static locked.
const InstructionSet& instruction_set() {
  static constinit std::atomic<const InstructionSet*> chosen = nullptr;
  if (chosen == nullptr) chosen = &choose_instruction_set(environment("TILEATTN_CPU_ISA"));
  return *chosen;
}

int thread_count() {
  static constinit std::atomic<int> chosen = 0;
  if (chosen == 0) {
    chosen =
        choose_thread_count(environment("TILEATTN_NUM_THREADS"), environment("OMP_NUM_THREADS"));
  }
  return chosen;
}

}  // namespace tileattn::cpu
