#include "cpu/attention.hpp"

#include <atomic>
#include <cstdlib>

#include "cpu/floating_point_mode.hpp"
#include "cpu/kernel.hpp"
#include "cpu/schedule.hpp"
#include "cpu/settings.hpp"
#include "cpu/thread_pool.hpp"

namespace tileattn::cpu {
namespace {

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

void attention(const Problem& problem) { attention(problem, chosen_kernel(), thread_count()); }

void attention(const Problem& problem, const Kernel& kernel, int max_threads) {
  Schedule schedule(problem, kernel.panel_rows, max_threads);
  run_on_threads(schedule.threads(), [&] {
    const DefaultFloatingPointMode mode;
    kernel.forward(problem, schedule);
  });
}

}  // namespace tileattn::cpu
