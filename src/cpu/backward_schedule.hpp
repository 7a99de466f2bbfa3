// A task of the backward pass owns its rows of d_q, but shares d_k and d_v with the other tasks of
// its sequence and KV head. Those add to each key's sums in the order in which they were handed
// out. Neither that order nor the partition depend on the threads, so the bits do not either.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "core/problem.hpp"
#include "cpu/schedule.hpp"
#include "cpu/sequences.hpp"

namespace tileattn::cpu {

/// It has no rows if its sequence has none, and is then there to zero d_k and d_v.
struct BackwardTask : Task {
  /// dim + dim_v sums for each of the sequence's `keys`.
  float* key_sums;

  /// Whether it must zero the sums, before it first calls Claim::pass().
  bool is_first;
};

class Claim;

class BackwardSchedule {
 public:
  /// With `shares_bias`, tasks of different sequences and KV heads are ordered too.
  BackwardSchedule(const Problem& problem, int panel_rows, bool shares_bias, int max_threads);

  /// How many threads the problem is worth: at least 1 and at most `max_threads`.
  [[nodiscard]] int threads() const;

 private:
  friend class Claim;

  /// What the tasks of one sequence and KV head share.
  struct KeySums {
    std::unique_ptr<float[]> sums;
    std::int64_t unfinished_tasks;
  };

  [[nodiscard]] Partition partition_of(const Sequence& sequence) const;

  std::vector<Sequence> sequences_;
  std::int64_t kv_heads_;
  std::int64_t group_;
  std::int64_t sums_per_key_;
  std::int64_t panel_rows_;
  bool shares_bias_;
  std::int64_t task_rows_ = 0;
  int threads_ = 1;

  std::mutex mutex_;  // guards all below, and what the running claims hold
  std::condition_variable progressed_;
  std::size_t next_sequence_ = 0;
  std::int64_t next_kv_head_ = 0;
  std::int64_t next_task_ = 0;
  std::shared_ptr<KeySums> open_sums_;
  std::vector<const Claim*> running_;  // oldest first
};

/// One thread's hold on one task after another. A task waits only for older ones, which are running
/// or done, so any number of threads will do.
class Claim {
 public:
  explicit Claim(BackwardSchedule& schedule) : schedule_(&schedule) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  /// Gives up a task that an exception has left unfinished.
  ~Claim();

  /// No task has more rows than this.
  [[nodiscard]] std::int64_t task_rows() const;

  /// Takes a task, or returns false when none is left.
  bool next(BackwardTask& task);

  /// Waits until older tasks have added all that they have for the keys before `key`.
  void await(std::int64_t key);

  /// Promises to add nothing more for the keys before `key`.
  void pass(std::int64_t key);

  /// Ends the task's adding. Returns true to the one task that thereby completes its key sums,
  /// which stay valid until next().
  bool finish();

 private:
  BackwardSchedule* schedule_;
  std::shared_ptr<BackwardSchedule::KeySums> key_sums_;
  std::int64_t passed_ = 0;
};

}  // namespace tileattn::cpu
