#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/problem.hpp"
#include "cpu/dispatch.hpp"
#include "cpu/sequences.hpp"

namespace tileattn::cpu {

/// Tiles of keys count from the first key that a sequence may read.
inline constexpr int kTileKeys = 128;

/// Some of a sequence's query rows that read one KV head. Those rows are numbered by query first
/// and by head second, so that grouped heads share each tile of keys.
struct Task {
  Sequence sequence;
  std::int64_t kv_head;
  std::int64_t first_row;
  std::int64_t rows;
};

/// The keys that a forward task attends to. If its rows have several KV splits, each split stores
/// its softmax states, and the one that finishes last merges them all.
struct KvSplit {
  Span keys;
  std::int64_t index = 0;
  std::int64_t count = 1;

  // These are set only if there are several splits.
  float* states = nullptr;      ///< of the task's first row in split 0
  std::int64_t row_stride = 0;  ///< a running max, a sum and an unnormalized output
  std::int64_t split_stride = 0;
  std::atomic<int>* finished = nullptr;
};

/// Call once a split's states are stored. Returns true for the last, which may then read them all.
bool finish_split(const KvSplit& split);

/// How the rows of each KV head of a sequence are divided into tasks. Only the last task may have
/// fewer rows.
struct Partition {
  std::int64_t tasks;
  std::int64_t task_rows;
};

/// The fewest tasks of whole panels, about equal in size. `rows` is at least 1.
Partition partition_evenly(std::int64_t rows, std::int64_t panel_rows,
                           std::int64_t max_task_panels);

/// From 1 to `max_threads`, for `passes` times the work of the forward pass.
int worthwhile_threads(const Problem& problem, const std::vector<Sequence>& sequences,
                       double passes, int max_threads);

/// Divides a problem into tasks and hands each out once. A row lands in the same lane of the same
/// panel whatever the partition, and the KV splits follow from the problem alone. That is why the
/// thread count never changes a result.
class Schedule {
 public:
  Schedule(const Problem& problem, const InstructionSet& kernels, int max_threads);

  /// How many threads the problem is worth: at least 1 and at most `max_threads`.
  [[nodiscard]] int threads() const;

  /// No task has more rows than this.
  [[nodiscard]] std::int64_t task_rows() const;

  /// With key_indices, each task has one query, which chooses up to so many keys. Otherwise -1.
  [[nodiscard]] std::int64_t most_chosen() const;

  /// Claims a task, or returns false when none is left. Thread-safe.
  bool next(Task& task, KvSplit& split);

 private:
  struct SequenceTasks {
    std::int64_t first;
    Partition partition;
    std::int64_t splits;
    std::int64_t first_state;  ///< its states are laid out as (KV head, split, row)
  };

  std::vector<Sequence> sequences_;
  std::vector<SequenceTasks> sequence_tasks_;
  std::int64_t group_;
  std::int64_t state_floats_;
  std::int64_t most_chosen_;
  std::int64_t task_rows_ = 0;
  std::int64_t tasks_ = 0;
  int threads_ = 1;
  std::atomic<std::int64_t> claimed_ = 0;
  std::unique_ptr<float[]> states_;
  std::vector<std::atomic<int>> finished_splits_;  // indexed like the states
};

}  // namespace tileattn::cpu
