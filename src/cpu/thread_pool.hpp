#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

namespace tileattn::cpu {

/// Runs `work` on this thread, and on up to `threads - 1` pooled ones that are free before it ends
/// here. So every run must draw on one shared supply of work, and any one must be able to do it
/// all. Returns when all runs have ended, and rethrows the first exception among them. Any number
/// of threads may call it at once, and so may a forked child.
void run_on_threads(int threads, const std::function<void()>& work);

/// Long work calls this often, with no lock held. It throws if the work is to stop: because another
/// run of it has thrown, or because the interrupt check throws. It takes a few nanoseconds.
void poll_interrupt();

/// Each time that a call has run for a fraction of a second more, its own thread calls `check`,
/// which may throw to stop it, and may itself make calls. At first there is none.
void set_interrupt_check(void (*check)());

/// Like `news.wait(lock, is_done)`, but it polls meanwhile. If that throws, `lock` is released.
template <class IsDone>
void wait_polling(std::condition_variable& news, std::unique_lock<std::mutex>& lock,
                  IsDone is_done) {
  while (!news.wait_for(lock, std::chrono::milliseconds(50), is_done)) {
    lock.unlock();
    poll_interrupt();
    lock.lock();
  }
}

}  // namespace tileattn::cpu
