#include "cpu/attention.hpp"

#include "cpu/floating_point_mode.hpp"
#include "cpu/kernel.hpp"
#include "cpu/schedule.hpp"
#include "cpu/settings.hpp"
#include "cpu/thread_pool.hpp"

namespace tileattn::cpu {

void attention(const Problem& problem) { attention(problem, chosen_kernel(), thread_count()); }

void attention(const Problem& problem, const Kernel& kernel, int max_threads) {
  Schedule schedule(problem, kernel.panel_rows, max_threads);
  run_on_threads(schedule.threads(), [&] {
    const DefaultFloatingPointMode mode;
    kernel.forward(problem, schedule);
  });
}

}  // namespace tileattn::cpu
