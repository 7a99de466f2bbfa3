#include "cpu/dispatch.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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
namespace amx {
extern const InstructionSet kKernels;
}
namespace neon {
extern const InstructionSet kKernels;
}

namespace {

#ifdef __x86_64__
// For the features that not every compiler's __builtin_cpu_supports knows.
struct CpuidLeaf {
  explicit CpuidLeaf(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

bool has_f16c() { return (CpuidLeaf(1).ecx & bit_F16C) != 0; }

bool has_amx() {
  constexpr unsigned kBf16AndTile = 1U << 22 | 1U << 24;
  return (CpuidLeaf(7).edx & kBf16AndTile) == kBf16AndTile && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

/// Linux refuses if it is too old, or if a thread's alternate signal stack is too small for the
/// tiles. A permission covers all threads, and the children of a fork.
bool request_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr unsigned long kTileData = 18;     // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const InstructionSet*> instruction_sets([[maybe_unused]] bool wants_amx) {
  std::vector<const InstructionSet*> sets{&baseline::kKernels};
#if defined(__x86_64__)
  __builtin_cpu_init();  // we may be called from a static initialiser
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    sets.push_back(&avx2::kKernels);
    if (__builtin_cpu_supports("avx512f")) {
      sets.push_back(&avx512::kKernels);
      if (wants_amx && has_amx() && request_amx()) sets.push_back(&amx::kKernels);
    }
  }
#elif defined(__aarch64__)
  sets.push_back(&neon::kKernels);
#endif
  return sets;
}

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

InstructionSet kernels_for(const InstructionSet& isa, DType dtype) {
  return isa.for_other_dtypes != nullptr && dtype != DType::bf16 ? *isa.for_other_dtypes : isa;
}

std::vector<const InstructionSet*> supported_instruction_sets() {
  return instruction_sets(/*wants_amx=*/true);
}

const InstructionSet& choose_instruction_set(std::string_view tileattn_cpu_isa) {
  const std::string wanted = lower_case(trimmed(tileattn_cpu_isa));
  if (wanted.empty()) return *supported_instruction_sets().back();

  // Permission for AMX makes every signal frame larger, so naming another set avoids asking.
  for (const InstructionSet* set : instruction_sets(/*wants_amx=*/wanted == "amx")) {
    if (wanted == set->name) return *set;
  }
  std::string names;
  for (const InstructionSet* set : supported_instruction_sets()) {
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
