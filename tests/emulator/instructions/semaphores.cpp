// Counts in global memory that threads wait on. Clusters run one after another, so a wait for one
// that has not started is a deadlock, as it may be on a GPU.
#include <utility>

#include "machine/memory.hpp"
#include "machine/scheduler.hpp"

namespace emulator {

void signal(u32* count, Site site) {
  increment(count, ~0U, site);
  for (Thread* thread : std::exchange(current_thread().block->cluster->waiting_for_signals, {})) {
    Scheduler::resume(*thread);
  }
  Scheduler::active().yield();  // or what follows a signal would always seem to come before it
}

void wait_for_signals(const u32* count, u32 least, Site site) {
  check_global(reinterpret_cast<const char*>(count), sizeof *count, site);
  Thread& thread = current_thread();
  while (*count < least) {
    thread.block->cluster->waiting_for_signals.push_back(&thread);
    Scheduler::active().suspend("a signal", site);
  }
}

}  // namespace emulator
