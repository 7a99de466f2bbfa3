#include "machine/scheduler.hpp"

#include <bit>
#include <cstdlib>

#include "machine/cluster.hpp"
#include "machine/reports.hpp"

namespace emulator {

Scheduler::Scheduler(std::span<Block> blocks, const EntryPoint& kernel, const void* arguments,
                     unsigned seed)
    : kernel_(kernel), arguments_(arguments), random_(seed) {
  int stacks = 0;
  for (Block& block : blocks) {
    int index = 0;
    for (Warp& warp : block.warps) {
      warps_.push_back(&warp);
      for (Thread& thread : warp.lanes) {
        thread.index = index++;
        thread.warp = &warp;
        thread.block = &block;
        thread.exited = thread.index >= block.threads;
        if (thread.exited) continue;
        thread.fibre.prepare(fibre_stack(stacks++), run_thread);
        resume(thread);
      }
    }
  }
}

std::optional<std::string> Scheduler::run() {
  active_ = this;
  current_ = pick_next();
  host_.switch_to(current_->fibre);
  active_ = nullptr;
  return fault_ ? fault_ : report_deadlock(warps_);
}

void Scheduler::suspend(const char* waits_on, Site site) {
  current_->waits_on = waits_on;
  current_->site = site;
  pass_on();
}

void Scheduler::yield() {
  resume(*current_);
  turns_left_ = 0;
  pass_on();
}

void Scheduler::run_thread() {
  Scheduler& self = active();
  self.kernel_.run(self.arguments_);
  Thread& thread = self.current();
  if (!thread.copies.empty()) self.fault({"its exit", 0}, "copies are still in flight");
  if (!thread.bulk_writes.empty() || !thread.uncommitted_writes.empty())
    self.fault({"its exit", 0}, "bulk writes are still in flight");
  thread.exited = true;
  ++thread.block->exited_threads;
  open_barrier_if_all_came(*thread.block->cluster);
  self.pass_on();
}

/// Null when no thread can run.
Thread* Scheduler::pick_next() {
  if (turns_left_-- <= 0 || favourite_->runnable == 0) {
    const std::size_t start = random_();
    for (std::size_t i = 0; i < warps_.size(); ++i) {
      favourite_ = warps_[(start + i) % warps_.size()];
      if (favourite_->runnable != 0) break;
    }
    if (favourite_->runnable == 0) return nullptr;
    turns_left_ = 16 << random_() % 16;
    lowest_lane_first_ = random_() % 2 == 0;
  }
  std::uint32_t& lanes = favourite_->runnable;
  const int lane = lowest_lane_first_ ? std::countr_zero(lanes) : 31 - std::countl_zero(lanes);
  lanes &= ~(1U << lane);
  return &favourite_->lanes[lane];
}

void Scheduler::pass_on() {
  Thread* const previous = current_;
  Thread* const next = pick_next();
  if (next == nullptr) leave();
  current_ = next;
  if (next != previous) previous->fibre.switch_to(next->fibre);
}

void Scheduler::note_fault(Site site, const std::string& what) {
  fault_ = tileattn::concat("thread ", current_->index, " of block ", current_->block->index,
                            " at ", describe(site), ": ", what);
}

void Scheduler::leave() {
  current_->fibre.switch_to(host_);
  std::abort();  // the host never switches back
}

}  // namespace emulator
