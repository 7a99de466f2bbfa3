#include "cpu/schedule.hpp"

#include <algorithm>

#include "device/shared/types.hpp"

namespace tileattn::cpu {
namespace {

using device::ceil_div;

// Several tasks a thread even out causal triangles and busy cores.
constexpr std::int64_t kTasksPerThread = 4;

// But each task packs its keys anew, so only a thread that would have none is a reason to cut them
// finer than this fraction of the most rows.
constexpr std::int64_t kMaxTaskShrinkage = 8;

// About as long as it takes to wake a thread.
constexpr double kMinMultiplyAddsPerThread = 2e6;

// Reading a key or a query costs about as much as multiplying it with this many others.
constexpr double kReadCost = 16;

// A KV split is at least this fraction of a call's work. That is enough splits for a large machine,
// and it bounds their states to this many panels. The thread count must have no say.
constexpr double kMaxSplitPanels = 128;

// Enough keys that storing and merging a split's states costs little.
constexpr double kMinSplitKeys = 1024;

/// From the first key that any of the sequence's queries sees to the last.
Span seen_keys(const Sequence& sequence) {
  const auto [begin, end] = sequence.keys;
  return {.begin = std::clamp(sequence.q_offset - sequence.lookback, begin, end),
          .end = std::clamp(sequence.q_offset + sequence.queries + sequence.lookahead, begin, end)};
}

/// No query of the sequence sees more keys than this.
double keys_per_query(const Sequence& sequence) {
  const auto [begin, end] = seen_keys(sequence);
  return static_cast<double>(std::min(end - begin, sequence.lookback + sequence.lookahead + 1));
}

/// One of `count` about equal runs of whole tiles, which together cover the keys that are seen.
Span split_keys(const Sequence& sequence, std::int64_t index, std::int64_t count) {
  const Span seen = seen_keys(sequence);
  const std::int64_t origin = seen.begin - (seen.begin - sequence.keys.begin) % kTileKeys;
  const auto tiles = ceil_div<std::int64_t>(seen.end - origin, kTileKeys);
  return {.begin = origin + tiles * index / count * kTileKeys,
          .end = origin + tiles * (index + 1) / count * kTileKeys};
}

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
    const auto chosen = static_cast<double>(problem.top_k.value_or(0));
    products += problem.top_k ? chosen * (rows + kReadCost * static_cast<double>(sequence.queries))
                              : rows * keys + kReadCost * (rows + keys);
  }
  const double multiply_adds =
      passes * products * static_cast<double>(problem.kv_heads * (problem.dim + problem.dim_v));
  return static_cast<int>(
      std::clamp<double>(multiply_adds / kMinMultiplyAddsPerThread, 1, max_threads));
}

bool finish_split(const KvSplit& split) {
  return split.finished->fetch_add(1, std::memory_order_acq_rel) + 1 == split.count;
}

Schedule::Schedule(const Problem& problem, const InstructionSet& kernels, int max_threads)
    : sequences_(sequences_of(problem)),
      group_(problem.heads / problem.kv_heads),
      state_floats_(2 + problem.dim_v),
      most_chosen_(problem.top_k.value_or(-1)) {
  const int panel_rows = kernels.panel_rows;
  std::erase_if(sequences_, [](const Sequence& sequence) { return sequence.queries == 0; });
  const std::int64_t threads = worthwhile_threads(problem, sequences_, 1, max_threads);

  const auto panels_of = [&](const Sequence& sequence) {
    return problem.kv_heads * ceil_div<std::int64_t>(sequence.queries * group_, panel_rows);
  };
  double work = 0;
  for (const Sequence& sequence : sequences_) {
    work += static_cast<double>(panels_of(sequence)) * keys_per_query(sequence);
  }
  const double keys_per_split = std::max(work / kMaxSplitPanels, kMinSplitKeys);
  const auto splits_of = [&](const Sequence& sequence) -> std::int64_t {
    if (problem.batch_invariant || problem.top_k) return 1;
    return static_cast<std::int64_t>(std::max(keys_per_query(sequence) / keys_per_split, 1.0));
  };

  std::int64_t max_task_panels = kernels.max_task_rows / panel_rows;
  if (threads > 1) {
    std::int64_t all_panels = 0;
    for (const Sequence& sequence : sequences_) {
      all_panels += panels_of(sequence) * splits_of(sequence);
    }
    const std::int64_t least = std::min(max_task_panels / kMaxTaskShrinkage, all_panels / threads);
    max_task_panels =
        std::clamp(ceil_div(all_panels, threads * kTasksPerThread), least, max_task_panels);
  }

  std::int64_t states = 0;
  sequence_tasks_.reserve(sequences_.size());
  for (const Sequence& sequence : sequences_) {
    const std::int64_t rows = sequence.queries * group_;
    const Partition partition = problem.top_k ? Partition{sequence.queries, group_}
                                              : partition_evenly(rows, panel_rows, max_task_panels);
    const std::int64_t splits = splits_of(sequence);
    sequence_tasks_.push_back(
        {.first = tasks_, .partition = partition, .splits = splits, .first_state = states});
    tasks_ += problem.kv_heads * partition.tasks * splits;
    if (splits > 1) states += problem.kv_heads * splits * rows;
    task_rows_ = std::max(task_rows_, partition.task_rows);
  }
  threads_ = static_cast<int>(std::min(threads, tasks_));

  if (states > 0) {
    states_ = std::make_unique_for_overwrite<float[]>(states * state_floats_);
    finished_splits_ = std::vector<std::atomic<int>>(states);
  }
}

int Schedule::threads() const { return threads_; }

std::int64_t Schedule::task_rows() const { return task_rows_; }

std::int64_t Schedule::most_chosen() const { return most_chosen_; }

bool Schedule::next(Task& task, KvSplit& split) {
  const std::int64_t index = claimed_.fetch_add(1, std::memory_order_relaxed);
  if (index >= tasks_) return false;

  const auto found =
      std::ranges::upper_bound(sequence_tasks_, index, {}, &SequenceTasks::first) - 1;
  const Sequence& sequence = sequences_[found - sequence_tasks_.begin()];
  const std::int64_t rows = sequence.queries * group_;
  const std::int64_t splits = found->splits;
  const std::int64_t in_sequence = (index - found->first) / splits;
  const auto [per_head, task_rows] = found->partition;

  // Late rows first: under a causal mask they take longest, and a call should end on short tasks.
  const std::int64_t first_row = (per_head - 1 - in_sequence % per_head) * task_rows;
  task = {.sequence = sequence,
          .kv_head = in_sequence / per_head,
          .first_row = first_row,
          .rows = std::min(task_rows, rows - first_row)};

  split = {.keys = sequence.keys};
  if (splits > 1) {
    const std::int64_t split_index = (index - found->first) % splits;
    const std::int64_t state = found->first_state + task.kv_head * splits * rows + first_row;
    split = {.keys = split_keys(sequence, split_index, splits),
             .index = split_index,
             .count = splits,
             .states = &states_[state * state_floats_],
             .row_stride = state_floats_,
             .split_stride = rows * state_floats_,
             .finished = &finished_splits_[state]};
  }
  return true;
}

}  // namespace tileattn::cpu
