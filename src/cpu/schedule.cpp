#include "cpu/schedule.hpp"

#include <algorithm>

#include "device/shared/types.hpp"

namespace tileattn::cpu {
namespace {

using device::ceil_div;

// Enough rows that fetching a tile of keys costs little, and few enough to stay in the L2 cache.
constexpr std::int64_t kMaxTaskRows = 480;

// Several tasks a thread even out causal triangles and busy cores.
constexpr std::int64_t kTasksPerThread = 4;

// About as long as it takes to wake a thread.
constexpr double kMinMultiplyAddsPerThread = 2e6;

// Reading a key or a query costs about as much as multiplying it with this many others.
constexpr double kReadCost = 16;

}  // namespace

Partition partition_evenly(std::int64_t rows, std::int64_t panel_rows,
                           std::int64_t max_task_panels) {
  const std::int64_t panels = ceil_div(rows, panel_rows);
  const std::int64_t tasks = ceil_div(panels, max_task_panels);
  return {.tasks = tasks, .task_rows = std::min(ceil_div(panels, tasks) * panel_rows, rows)};
}

int worthwhile_threads(const Problem& problem, const std::vector<Sequence>& sequences,
                       double passes, int max_threads) {
  const std::int64_t group = problem.heads / problem.kv_heads;
  double products = 0;
  for (const Sequence& sequence : sequences) {
    const auto rows = static_cast<double>(sequence.queries * group);
    const auto keys = static_cast<double>(std::min(sequence.keys.end - sequence.keys.begin,
                                                   sequence.lookback + sequence.lookahead + 1));
    products += rows * keys + kReadCost * (rows + keys);
  }
  const double multiply_adds =
      passes * products * static_cast<double>(problem.kv_heads * (problem.dim + problem.dim_v));
  return static_cast<int>(
      std::clamp<double>(multiply_adds / kMinMultiplyAddsPerThread, 1, max_threads));
}

Schedule::Schedule(const Problem& problem, int panel_rows, int max_threads)
    : sequences_(sequences_of(problem)), group_(problem.heads / problem.kv_heads) {
  std::erase_if(sequences_, [](const Sequence& sequence) { return sequence.queries == 0; });
  const std::int64_t threads = worthwhile_threads(problem, sequences_, 1, max_threads);

  std::int64_t max_task_panels = kMaxTaskRows / panel_rows;
  if (threads > 1) {
    std::int64_t all_panels = 0;
    for (const Sequence& sequence : sequences_) {
      all_panels +=
          problem.kv_heads * ceil_div<std::int64_t>(sequence.queries * group_, panel_rows);
    }
    max_task_panels = std::min(max_task_panels, ceil_div(all_panels, threads * kTasksPerThread));
  }

  sequence_tasks_.reserve(sequences_.size());
  for (const Sequence& sequence : sequences_) {
    const Partition partition =
        partition_evenly(sequence.queries * group_, panel_rows, max_task_panels);
    sequence_tasks_.push_back({.first = tasks_, .partition = partition});
    tasks_ += problem.kv_heads * partition.tasks;
    task_rows_ = std::max(task_rows_, partition.task_rows);
  }
  threads_ = static_cast<int>(std::min(threads, tasks_));
}

int Schedule::threads() const { return threads_; }

std::int64_t Schedule::task_rows() const { return task_rows_; }

bool Schedule::next(Task& task) {
  const std::int64_t index = claimed_.fetch_add(1, std::memory_order_relaxed);
  if (index >= tasks_) return false;

  const auto found =
      std::ranges::upper_bound(sequence_tasks_, index, {}, &SequenceTasks::first) - 1;
  const Sequence& sequence = sequences_[found - sequence_tasks_.begin()];
  const std::int64_t in_sequence = index - found->first;
  const auto [per_head, task_rows] = found->partition;

  // Late rows first: under a causal mask they take longest, and a call should end on short tasks.
  const std::int64_t first_row = (per_head - 1 - in_sequence % per_head) * task_rows;
  task = {.sequence = sequence,
          .kv_head = in_sequence / per_head,
          .first_row = first_row,
          .rows = std::min(task_rows, sequence.queries * group_ - first_row)};
  return true;
}

}  // namespace tileattn::cpu
