#include "util/threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>
#include <exception>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "util/text.hpp"

namespace tileattn {
namespace {

/// Python's check may wait 5 ms for its lock, which must stay a small part of this.
constexpr std::chrono::milliseconds kCheckInterval(200);
constexpr std::chrono::milliseconds kProgressInterval(100);

/// Bridges the gap between two calls, and keeps a core from other work only briefly.
constexpr std::chrono::microseconds kSpinTime(200);

constinit std::atomic<void (*)()> interrupt_check = nullptr;

/// Right to a few milliseconds, and quicker to read than any other clock.
std::chrono::nanoseconds coarse_time() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

using Clock = std::chrono::steady_clock;

/// Returns false if the deadline came first.
template <class IsDone>
bool spin_until(Clock::time_point deadline, IsDone is_done) {
  while (Clock::now() < deadline) {
    if (is_done()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return false;
}

/// One call's parallel region. It lives on the caller's stack, guarded by the pool's mutex.
struct Region {
  const std::function<void()>* work = nullptr;
  int vacancies = 0;  ///< how many more workers may join
  int running = 0;
  std::exception_ptr failure = nullptr;
  std::atomic<bool> has_failed = false;  ///< read without the mutex

  void fail(std::exception_ptr thrown) {
    if (!failure) failure = std::move(thrown);
    has_failed = true;
  }
};

/// Ends a thread's work after another one's failure, which is the one that gets reported.
struct Cancelled : std::exception {};

/// What poll_interrupt() watches on this thread.
struct Watch {
  const Region* region = nullptr;
  std::chrono::nanoseconds next_check = std::chrono::nanoseconds::max();  ///< never, in a worker
};
constinit thread_local Watch watch;

class ThreadPool {
 public:
  ~ThreadPool() {
    std::unique_lock lock(mutex_);
    is_closing_ = true;
    opened_.notify_all();
    lock.unlock();
    for (std::thread& worker : workers_) worker.join();
  }

  /// Offers the region to the workers for as long as this thread runs `own_work`.
  void run(Region& region, const std::function<void()>& own_work) {
    std::unique_lock lock(mutex_);
    grow_to(region.vacancies);
    open_regions_.push_back(&region);
    opened_.notify(region.vacancies);

    take_part(region, own_work, lock);

    std::erase(open_regions_, &region);
    const auto has_ended = [&] { return region.running == 0; };
    try {
      if (!region.failure) ended_.wait_polling(lock, has_ended);
    } catch (...) {
      lock.lock();
      region.fail(std::current_exception());
    }
    ended_.wait(lock, has_ended);
    if (region.failure) std::rethrow_exception(region.failure);
  }

  [[nodiscard]] bool has_workers() const { return !workers_.empty(); }

 private:
  void grow_to(int workers) {
    try {
      while (std::ssize(workers_) < workers) workers_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {
      return;  // at the system's limit, fewer threads give the same result
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      opened_.wait(lock, [this] { return is_closing_ || !open_regions_.empty(); });
      if (is_closing_) return;
      Region& region = *open_regions_.front();
      if (--region.vacancies == 0) open_regions_.erase(open_regions_.begin());
      take_part(region, *region.work, lock);
      if (region.running == 0) ended_.notify_all();
    }
  }

  /// Runs `work` with the lock released.
  static void take_part(Region& region, const std::function<void()>& work, Condition::Lock& lock) {
    ++region.running;
    lock.unlock();
    const Region* const outer = std::exchange(watch.region, &region);
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    watch.region = outer;
    lock.lock();
    if (failure) region.fail(failure);
    --region.running;
  }

  SpinningMutex mutex_;
  Condition opened_;
  Condition ended_;
  std::vector<Region*> open_regions_;
  std::vector<std::thread> workers_;
  bool is_closing_ = false;
};

// Never destroyed: exit waits for no worker, and a call from a static destructor still works.
// Not a local static either, because a fork during its initialisation would leave it locked.
constinit std::atomic<ThreadPool*> current_pool = nullptr;

// A child has none of the workers, and the mutex may be held for ever, so it starts a new pool.
[[gnu::constructor]] void abandon_pool_on_fork() {
  pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
}

ThreadPool& shared_pool() {
  ThreadPool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<ThreadPool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

int available_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

void run_on_threads(int threads, const std::function<void()>& work) {
  watch.next_check = coarse_time() + kCheckInterval;
  if (threads <= 1) return work();
  Region region{.work = &work, .vacancies = threads - 1};
  shared_pool().run(region, work);
}

void run_in_parallel(int count, const std::function<void(int)>& task,
                     const std::function<void(int, int)>& progress) {
  if (progress) progress(0, count);
  if (count == 0) return;

  std::atomic<int> next = 0;
  std::mutex mutex;
  std::condition_variable finished;
  int done = 0;
  const std::function<void()> work = [&] {
    for (int index = next++; index < count && !watch.region->has_failed; index = next++) {
      task(index);
      const std::scoped_lock lock(mutex);
      ++done;
      finished.notify_one();
    }
  };

  ThreadPool pool;  // slow tasks must neither wait for the shared workers nor keep them busy
  Region region{.work = &work, .vacancies = std::min(count, available_cores())};
  pool.run(region, [&] {
    if (!pool.has_workers()) fail("could not start a thread");
    watch.region = nullptr;  // the calls that `progress` makes are no part of the region
    for (int reported = 0; reported < count;) {
      std::unique_lock lock(mutex);
      finished.wait_for(lock, kProgressInterval, [&] { return done != reported; });
      reported = done;
      lock.unlock();
      if (region.has_failed) return;
      if (progress) progress(reported, count);
    }
  });
}

void poll_interrupt() {
  if (watch.region != nullptr && watch.region->has_failed) throw Cancelled();
  if (coarse_time() < watch.next_check) return;
  if (void (*const check)() = interrupt_check) {
    // The calls that `check` makes are no part of the region.
    const Region* const region = std::exchange(watch.region, nullptr);
    check();
    watch.region = region;
  }
  watch.next_check = coarse_time() + kCheckInterval;
}

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void SpinningMutex::lock() {
  const auto try_lock = [this] { return mutex_.try_lock(); };
  if (!try_lock() && !spin_until(Clock::now() + kSpinTime, try_lock)) mutex_.lock();
}

void Condition::notify(int sleepers) {
  ++notifications_;
  for (int i = 0; i < sleepers; ++i) sleepers_.notify_one();
}

void Condition::notify_all() {
  ++notifications_;
  sleepers_.notify_all();
}

void Condition::wait(Lock& lock, const std::function<bool()>& is_done) {
  spin(lock, is_done);
  sleepers_.wait(lock, is_done);
}

void Condition::wait_polling(Lock& lock, const std::function<bool()>& is_done) {
  spin(lock, is_done);
  while (!sleepers_.wait_for(lock, std::chrono::milliseconds(50), is_done)) {
    lock.unlock();
    poll_interrupt();
    lock.lock();
  }
}

void Condition::spin(Lock& lock, const std::function<bool()>& is_done) const {
  const Clock::time_point deadline = Clock::now() + kSpinTime;
  for (bool has_time = true; has_time && !is_done();) {
    const std::uint64_t seen = notifications_;
    lock.unlock();
    has_time = spin_until(deadline, [&] { return notifications_ != seen; });
    lock.lock();
  }
}

KeyLock::KeyLock(std::string_view key) {
  static constinit std::array<std::atomic<pid_t>, 1024> holders{};
  holder_ = &holders[std::hash<std::string_view>()(key) % holders.size()];
  const pid_t this_process = getpid();
  while (holder_->exchange(this_process) == this_process) holder_->wait(this_process);
}

KeyLock::~KeyLock() {
  *holder_ = 0;
  holder_->notify_all();
}

}  // namespace tileattn
