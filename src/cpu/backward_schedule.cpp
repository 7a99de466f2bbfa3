#include "cpu/backward_schedule.hpp"

#include <algorithm>

#include "util/threads.hpp"

namespace tileattn::cpu {
namespace {

// Enough rows that fetching a tile of keys and adding to its sums cost little.
constexpr std::int64_t kMaxBackwardTaskRows = 192;

// Five GEMMs to the forward's two.
constexpr double kForwardPasses = 2.5;

}  // namespace

BackwardSchedule::BackwardSchedule(const Problem& problem, int panel_rows, bool shares_bias,
                                   int max_threads)
    : sequences_(sequences_of(problem)),
      kv_heads_(problem.kv_heads),
      group_(problem.heads / problem.kv_heads),
      sums_per_key_(problem.dim + problem.dim_v),
      panel_rows_(panel_rows),
      shares_bias_(shares_bias) {
  std::int64_t tasks = 0;
  for (const Sequence& sequence : sequences_) {
    const Partition partition = partition_of(sequence);
    tasks += kv_heads_ * partition.tasks;
    task_rows_ = std::max(task_rows_, partition.task_rows);
  }
  threads_ = static_cast<int>(std::clamp<std::int64_t>(
      tasks, 1, worthwhile_threads(problem, sequences_, kForwardPasses, max_threads)));
  running_.reserve(threads_);
}

int BackwardSchedule::threads() const { return threads_; }

Partition BackwardSchedule::partition_of(const Sequence& sequence) const {
  const std::int64_t rows = sequence.queries * group_;
  if (rows == 0) return {.tasks = 1, .task_rows = 0};
  return partition_evenly(rows, panel_rows_, kMaxBackwardTaskRows / panel_rows_);
}

Claim::~Claim() {
  const std::scoped_lock lock(schedule_->mutex_);
  if (std::erase(schedule_->running_, this) > 0) schedule_->progressed_.notify_all();
}

std::int64_t Claim::task_rows() const { return schedule_->task_rows_; }

bool Claim::next(BackwardTask& task) {
  key_sums_.reset();
  BackwardSchedule& schedule = *schedule_;
  const std::scoped_lock lock(schedule.mutex_);
  if (schedule.next_sequence_ == schedule.sequences_.size()) return false;

  const Sequence& sequence = schedule.sequences_[schedule.next_sequence_];
  const auto [tasks, task_rows] = schedule.partition_of(sequence);
  const bool is_first = schedule.next_task_ == 0;
  if (is_first) {
    const std::int64_t size = (sequence.keys.end - sequence.keys.begin) * schedule.sums_per_key_;
    schedule.open_sums_ = std::make_shared<BackwardSchedule::KeySums>(BackwardSchedule::KeySums{
        .sums = std::make_unique_for_overwrite<float[]>(size), .unfinished_tasks = tasks});
  }
  key_sums_ = schedule.open_sums_;
  passed_ = 0;
  schedule.running_.push_back(this);

  // Late rows first: under a causal mask they take longest, and under a window they start furthest
  // on, so the next task seldom catches up.
  const std::int64_t first_row = (tasks - 1 - schedule.next_task_) * task_rows;
  task = {{.sequence = sequence,
           .kv_head = schedule.next_kv_head_,
           .first_row = first_row,
           .rows = std::min(task_rows, sequence.queries * schedule.group_ - first_row)},
          key_sums_->sums.get(),
          is_first};

  if (++schedule.next_task_ == tasks) {
    schedule.next_task_ = 0;
    schedule.open_sums_.reset();
    if (++schedule.next_kv_head_ == schedule.kv_heads_) {
      schedule.next_kv_head_ = 0;
      ++schedule.next_sequence_;
    }
  }
  return true;
}

void Claim::await(std::int64_t key) {
  const auto is_in_the_way = [&](const Claim* older) {
    return older->passed_ < key && (schedule_->shares_bias_ || older->key_sums_ == key_sums_);
  };
  const auto& running = schedule_->running_;
  std::unique_lock lock(schedule_->mutex_);
  wait_polling(schedule_->progressed_, lock, [&] {
    return std::none_of(running.begin(), std::ranges::find(running, this), is_in_the_way);
  });
}

void Claim::pass(std::int64_t key) {
  const std::scoped_lock lock(schedule_->mutex_);
  passed_ = key;
  schedule_->progressed_.notify_all();
}

bool Claim::finish() {
  const std::scoped_lock lock(schedule_->mutex_);
  std::erase(schedule_->running_, this);
  schedule_->progressed_.notify_all();
  return --key_sums_->unfinished_tasks == 0;
}

}  // namespace tileattn::cpu
