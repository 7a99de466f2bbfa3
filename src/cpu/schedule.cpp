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

Cuts cut_evenly(std::int64_t rows, std::int64_t panel_rows, std::int64_t max_task_panels) {
  const std::int64_t panels = ceil_div(rows, panel_rows);
  const std::int64_t tasks = ceil_div(panels, max_task_panels);
  return {.tasks = tasks, .task_rows = std::min(ceil_div(panels, tasks) * panel_rows, rows)};
}

int worthwhile_threads(const Problem& problem, const std::vector<Sample>& samples, double passes,
                       int max_threads) {
  const std::int64_t group = problem.heads / problem.kv_heads;
  double products = 0;
  for (const Sample& sample : samples) {
    const auto rows = static_cast<double>(sample.queries * group);
    const auto keys = static_cast<double>(
        std::min(sample.keys.end - sample.keys.begin, sample.lookback + sample.lookahead + 1));
    products += rows * keys + kReadCost * (rows + keys);
  }
  const double multiply_adds =
      passes * products * static_cast<double>(problem.kv_heads * (problem.dim + problem.dim_v));
  return static_cast<int>(
      std::clamp<double>(multiply_adds / kMinMultiplyAddsPerThread, 1, max_threads));
}

Schedule::Schedule(const Problem& problem, int panel_rows, int max_threads)
    : samples_(samples_of(problem)), group_(problem.heads / problem.kv_heads) {
  std::erase_if(samples_, [](const Sample& sample) { return sample.queries == 0; });
  const std::int64_t threads = worthwhile_threads(problem, samples_, 1, max_threads);

  std::int64_t max_task_panels = kMaxTaskRows / panel_rows;
  if (threads > 1) {
    std::int64_t all_panels = 0;
    for (const Sample& sample : samples_) {
      all_panels += problem.kv_heads * ceil_div<std::int64_t>(sample.queries * group_, panel_rows);
    }
    max_task_panels = std::min(max_task_panels, ceil_div(all_panels, threads * kTasksPerThread));
  }

  sample_tasks_.reserve(samples_.size());
  for (const Sample& sample : samples_) {
    const Cuts cuts = cut_evenly(sample.queries * group_, panel_rows, max_task_panels);
    sample_tasks_.push_back({.first = tasks_, .cuts = cuts});
    tasks_ += problem.kv_heads * cuts.tasks;
    task_rows_ = std::max(task_rows_, cuts.task_rows);
  }
  threads_ = static_cast<int>(std::min(threads, tasks_));
}

int Schedule::threads() const { return threads_; }

std::int64_t Schedule::task_rows() const { return task_rows_; }

bool Schedule::next(Task& task) {
  const std::int64_t index = claimed_.fetch_add(1, std::memory_order_relaxed);
  if (index >= tasks_) return false;

  const auto found = std::ranges::upper_bound(sample_tasks_, index, {}, &SampleTasks::first) - 1;
  const Sample& sample = samples_[found - sample_tasks_.begin()];
  const std::int64_t in_sample = index - found->first;
  const auto [per_head, task_rows] = found->cuts;

  // Late rows first: under a causal mask they take longest, and a call should end on short tasks.
  const std::int64_t first_row = (per_head - 1 - in_sample % per_head) * task_rows;
  task = {.sample = sample,
          .kv_head = in_sample / per_head,
          .first_row = first_row,
          .rows = std::min(task_rows, sample.queries * group_ - first_row)};
  return true;
}

}  // namespace tileattn::cpu
