// Running work on several threads, and interrupting it.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string_view>

namespace tileattn {

/// How many cores the calling thread may use; at least 1.
int available_cores();

/// Runs `work` on this thread, and on up to `threads - 1` pooled ones that are free before it ends
/// here. So every run must draw on one shared supply of work, and any one must be able to do it
/// all. Returns when all runs have ended, and rethrows the first exception among them. Any number
/// of threads may call it at once, and so may a forked child.
void run_on_threads(int threads, const std::function<void()>& work);

/// Runs the slow tasks 0 to count - 1, on a new thread for each available core.
///
/// `progress`, unless empty, is called on the caller's thread: at the start, as tasks finish, and
/// ten times a second in between, so that it can notice an interrupt. Once it or a task throws, no
/// more tasks start; the exception is rethrown when the running ones have ended.
void run_in_parallel(int count, const std::function<void(int index)>& task,
                     const std::function<void(int done, int total)>& progress);

/// Long work calls this often, with no lock held. It throws if the work is to stop: because another
/// run of it has thrown, or because the interrupt check throws. It takes a few nanoseconds.
void poll_interrupt();

/// Each time that a call has run for a fraction of a second more, its own thread calls `check`,
/// which may throw to stop it, and may itself make calls. At first there is none.
void set_interrupt_check(void (*check)());

/// Waking a thread takes longer than many a wait, so these two spin for a moment before they sleep.
class SpinningMutex {
 public:
  void lock();
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

/// A condition variable. Notify it with the mutex held.
class Condition {
 public:
  using Lock = std::unique_lock<SpinningMutex>;

  /// Wakes up to that many sleepers. Spinning threads all notice.
  void notify(int sleepers);
  void notify_all();

  void wait(Lock& lock, const std::function<bool()>& is_done);

  /// Polls for interrupts meanwhile. If that throws, `lock` is released.
  void wait_polling(Lock& lock, const std::function<bool()>& is_done);

 private:
  void spin(Lock& lock, const std::function<bool()>& is_done) const;

  std::condition_variable_any sleepers_;
  std::atomic<std::uint64_t> notifications_ = 0;  ///< spinning on it leaves the mutex alone
};

/// For a scope, blocks this process's other threads that name the same key, and rarely one that
/// names another. Unlike a mutex, it is free in a forked child, where its holder does not exist.
class KeyLock {
 public:
  explicit KeyLock(std::string_view key);
  KeyLock(const KeyLock&) = delete;
  KeyLock& operator=(const KeyLock&) = delete;
  ~KeyLock();

 private:
  std::atomic<pid_t>* holder_;
};

}  // namespace tileattn
