// Runs the threads of some blocks, one fibre each, until all have exited.
//
// A thread runs until it has to wait. Warps take turns in a seeded random order, and for random
// lengths of time, so that one may get as far ahead of the others as its barriers allow. An
// instruction that waits for something new needs only suspend() and resume().
#pragma once

#include <optional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "machine/state.hpp"
#include "util/text.hpp"

namespace emulator {

class Scheduler {
 public:
  /// `blocks` are those that must be resident together.
  Scheduler(std::span<Block> blocks, const EntryPoint& kernel, const void* arguments,
            unsigned seed);

  /// What went wrong, if anything did.
  std::optional<std::string> run();

  static Scheduler& active() { return *active_; }
  [[nodiscard]] Thread& current() const { return *current_; }

  /// Stops the current thread until another resumes it.
  void suspend(const char* waits_on, Site site);
  static void resume(Thread& thread) { thread.warp->runnable |= 1U << thread.lane(); }

  /// Gives any warp the chance to run first.
  void yield();

  /// Ends the launch, blaming the current thread.
  template <class... Parts>
  [[noreturn]] void fault(Site site, const Parts&... parts) {
    note_fault(site, tileattn::concat(parts...));
    leave();
  }

 private:
  static void run_thread();
  Thread* pick_next();
  void pass_on();
  void note_fault(Site site, const std::string& what);
  [[noreturn]] void leave();

  static inline Scheduler* active_ = nullptr;

  EntryPoint kernel_;
  const void* arguments_;
  std::vector<Warp*> warps_;
  Fibre host_;
  Thread* current_ = nullptr;
  std::optional<std::string> fault_;

  std::mt19937 random_;
  Warp* favourite_ = nullptr;
  int turns_left_ = 0;
  bool lowest_lane_first_ = true;
};

inline Thread& current_thread() { return Scheduler::active().current(); }

template <class... Parts>
[[noreturn]] void fault(Site site, const Parts&... parts) {
  Scheduler::active().fault(site, parts...);
}

}  // namespace emulator
