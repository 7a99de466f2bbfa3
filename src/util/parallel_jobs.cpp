#include "util/parallel_jobs.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "util/cores.hpp"

namespace tileattn {
namespace {

class Crew {
 public:
  Crew(int count, const std::function<void(int)>& job) : count_(count), job_(job) {}
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew() {
    next_ = count_;
    for (std::thread& thread : threads_) thread.join();
  }

  void add_thread() {
    threads_.emplace_back([this] { work(); });
  }

  /// How many jobs are done, once that differs from `known` or a moment has passed.
  int wait_for_news(int known) {
    std::unique_lock lock(mutex_);
    news_.wait_for(lock, std::chrono::milliseconds(100),
                   [&] { return done_ != known || failure_; });
    if (failure_) std::rethrow_exception(failure_);
    return done_;
  }

 private:
  void work() {
    try {
      for (int index = next_++; index < count_; index = next_++) {
        job_(index);
        const std::scoped_lock lock(mutex_);
        ++done_;
        news_.notify_one();
      }
    } catch (...) {
      next_ = count_;
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      news_.notify_one();
    }
  }

  const int count_;
  const std::function<void(int)>& job_;
  std::atomic<int> next_ = 0;
  std::vector<std::thread> threads_;

  std::mutex mutex_;
  std::condition_variable news_;
  int done_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

void run_in_parallel(int count, const std::function<void(int)>& job,
                     const std::function<void(int, int)>& progress) {
  if (progress) progress(0, count);
  Crew crew(count, job);
  for (int wanted = std::min(count, available_cores()); wanted > 0; --wanted) crew.add_thread();
  for (int done = 0; done < count;) {
    done = crew.wait_for_news(done);
    if (progress) progress(done, count);
  }
}

}  // namespace tileattn
