#include "cpu/thread_pool.hpp"

#include <pthread.h>

#include <atomic>
#include <ctime>
#include <exception>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace tileattn::cpu {
namespace {

/// Python's check may wait 5 ms for its lock, which must stay a small part of this.
constexpr std::chrono::milliseconds kCheckInterval(200);

constinit std::atomic<void (*)()> interrupt_check = nullptr;

/// Right to a few milliseconds, and quicker to read than any other clock.
std::chrono::nanoseconds coarse_time() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

/// One call of run_on_threads. It lives on the caller's stack, guarded by the pool's mutex.
struct Job {
  const std::function<void()>* work = nullptr;
  int vacancies = 0;
  int running = 0;
  std::exception_ptr failure = nullptr;
  std::atomic<bool> has_failed = false;  ///< read without the mutex

  void fail(std::exception_ptr thrown) {
    if (!failure) failure = std::move(thrown);
    has_failed = true;
  }
};

/// Ends a run after another one's failure, which is the one that gets reported.
struct Abandoned : std::exception {};

/// What poll_interrupt() watches on this thread.
struct Watch {
  const Job* job = nullptr;
  std::chrono::nanoseconds next_check = std::chrono::nanoseconds::max();  ///< never, in the pool
};
constinit thread_local Watch watch;

class ThreadPool {
 public:
  void run(int helpers, const std::function<void()>& work) {
    Job job{.work = &work, .vacancies = helpers};
    std::unique_lock lock(mutex_);
    grow_to(helpers);
    open_jobs_.push_back(&job);
    for (int i = 0; i < helpers; ++i) job_opened_.notify_one();

    take_part(job, lock);

    std::erase(open_jobs_, &job);
    const auto has_ended = [&] { return job.running == 0; };
    try {
      if (!job.failure) wait_polling(job_ended_, lock, has_ended);
    } catch (...) {
      lock.lock();
      job.fail(std::current_exception());
    }
    job_ended_.wait(lock, has_ended);
    if (job.failure) std::rethrow_exception(job.failure);
  }

 private:
  void grow_to(int workers) {
    for (; workers_ < workers; ++workers_) {
      try {
        std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        return;  // at the system's limit, fewer threads give the same result
      }
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_opened_.wait(lock, [this] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      if (--job.vacancies == 0) open_jobs_.erase(open_jobs_.begin());
      take_part(job, lock);
      if (job.running == 0) job_ended_.notify_all();
    }
  }

  /// Runs the job's work with the lock released.
  static void take_part(Job& job, std::unique_lock<std::mutex>& lock) {
    ++job.running;
    lock.unlock();
    const Job* const outer_job = std::exchange(watch.job, &job);
    std::exception_ptr failure;
    try {
      (*job.work)();
    } catch (...) {
      failure = std::current_exception();
    }
    watch.job = outer_job;
    lock.lock();
    if (failure) job.fail(failure);
    --job.running;
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable job_ended_;
  std::vector<Job*> open_jobs_;
  int workers_ = 0;
};

// Never destroyed: exit waits for no worker, and a call from a static destructor still works.
// Not a local static either, because a fork during its initialisation would leave it locked.
constinit std::atomic<ThreadPool*> current_pool = nullptr;

// A child has none of the workers, and the mutex may be held for ever, so it starts a new pool.
[[gnu::constructor]] void abandon_pool_on_fork() {
  pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
}

ThreadPool& pool() {
  ThreadPool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<ThreadPool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

void run_on_threads(int threads, const std::function<void()>& work) {
  watch.next_check = coarse_time() + kCheckInterval;
  if (threads > 1) {
    pool().run(threads - 1, work);
  } else {
    work();
  }
}

void poll_interrupt() {
  if (watch.job != nullptr && watch.job->has_failed) throw Abandoned();
  if (coarse_time() < watch.next_check) return;
  if (void (*const check)() = interrupt_check) {
    const Job* const job = std::exchange(watch.job, nullptr);  // the check's own calls are not it
    check();
    watch.job = job;
  }
  watch.next_check = coarse_time() + kCheckInterval;
}

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

}  // namespace tileattn::cpu
