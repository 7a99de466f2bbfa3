// A task of the backward pass owns its rows of d_q, but shares d_k and d_v with the other tasks of
// its sequence and KV head. Those add to each key's sums in the order in which they were handed
// out. Neither that order nor the partition depend on the threads, so the bits do not either.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/problem.hpp"
#include "cpu/dispatch.hpp"
#include "cpu/schedule.hpp"
#include "cpu/sequences.hpp"
#include "util/threads.hpp"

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
  /// With `shares_sums`, tasks of different sequences and KV heads are ordered too.
  BackwardSchedule(const Problem& problem, const InstructionSet& kernels, bool shares_sums,
                   int max_threads);

  /// How many threads the problem is worth: at least 1 and at most `max_threads`.
  [[nodiscard]] int threads() const;

 private:
  friend class Claim;

  /// So that no vector of sums straddles two cache lines.
  struct alignas(64) Line {
    static constexpr std::int64_t kFloats = 16;
    float floats[kFloats];
  };

  /// What the tasks of one sequence and KV head share.
  struct Head {
    const Sequence* sequence;
    std::int64_t kv_head;
    Partition partition;
    std::int64_t unclaimed_tasks;
    std::int64_t unfinished_tasks;
    std::unique_ptr<Line[]> key_sums;
  };

  /// A head with unclaimed tasks, or null if there is none.
  std::shared_ptr<Head> choose_head();

  [[nodiscard]] Partition partition_of(const Sequence& sequence) const;

  std::vector<Sequence> sequences_;
  std::int64_t kv_heads_;
  std::int64_t group_;
  std::int64_t sums_per_key_;
  std::int64_t panel_rows_;
  std::int64_t max_task_panels_;
  bool shares_sums_;
  bool is_batch_invariant_;
  std::int64_t task_rows_ = 0;
  int threads_ = 1;

  SpinningMutex mutex_;  // guards all below, and what the running claims hold
  Condition progressed_;
  std::size_t next_sequence_ = 0;
  std::int64_t next_kv_head_ = 0;
  std::vector<std::shared_ptr<Head>> open_heads_;  // those begun that have unclaimed tasks
  std::vector<const Claim*> running_;              // oldest first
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

  /// Waits until the older tasks that share any sums with this one have finished.
  void await_all();

  /// Promises to add nothing more for the keys before `key`.
  void pass(std::int64_t key);

  /// Ends the task's adding. Returns true to the one task that thereby completes its key sums,
  /// which stay valid until next().
  bool finish();

 private:
  BackwardSchedule* schedule_;
  std::shared_ptr<BackwardSchedule::Head> head_;
  std::int64_t passed_ = 0;
};

}  // namespace tileattn::cpu
