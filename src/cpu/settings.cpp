#include "cpu/settings.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>

#include "util/ascii.hpp"
#include "util/cores.hpp"
#include "util/text.hpp"

namespace tileattn::cpu {
namespace {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

std::optional<int> parse_thread_count(std::string_view text) {
  const std::string_view digits = trimmed(text);
  const char* const first = digits.data();
  const char* const last = first + digits.size();
  int count = 0;
  const auto [stop, error] = std::from_chars(first, last, count);
  if (error != std::errc() || stop != last || count < 1 || count > kMaxThreads) return std::nullopt;
  return count;
}

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Settings are cached in atomics, because a fork could leave the guard of a local static locked.
const InstructionSet& chosen_instruction_set() {
  static constinit std::atomic<const InstructionSet*> chosen = nullptr;
  if (chosen == nullptr) chosen = &choose_instruction_set(environment("TILEATTN_CPU_ISA"));
  return *chosen;
}

}  // namespace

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

const Kernel& chosen_kernel() { return *chosen_instruction_set().kernel; }

std::string_view instruction_set() { return chosen_instruction_set().name; }

int thread_count() {
  static constinit std::atomic<int> chosen = 0;
  if (chosen == 0) {
    chosen =
        choose_thread_count(environment("TILEATTN_NUM_THREADS"), environment("OMP_NUM_THREADS"));
  }
  return chosen;
}

}  // namespace tileattn::cpu
