#include "cpu/backward_schedule.hpp"

#include <algorithm>
#include <limits>
#include <mutex>

#include "device/shared/types.hpp"

namespace tileattn::cpu {
namespace {

// Five GEMMs to the forward's two.
constexpr double kForwardPasses = 2.5;

// Threads share a KV head with more key sums than this, so that memory does not grow with their
// number. Its many tiles give them room to drift apart.
constexpr std::int64_t kMaxUnsharedSums = 1 << 20;

}  // namespace

BackwardSchedule::BackwardSchedule(const Problem& problem, const InstructionSet& kernels,
                                   bool shares_sums, int max_threads)
    : sequences_(sequences_of(problem)),
      kv_heads_(problem.kv_heads),
      group_(problem.heads / problem.kv_heads),
      sums_per_key_(problem.dim + problem.dim_v),
      panel_rows_(kernels.panel_rows),
      max_task_panels_(kernels.max_backward_task_rows / kernels.panel_rows),
      shares_sums_(shares_sums),
      is_batch_invariant_(problem.batch_invariant) {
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
  if (!is_batch_invariant_) return partition_evenly(rows, panel_rows_, max_task_panels_);
  // Padding at the end must not move the rows at which dK and dV are summed.
  const std::int64_t task_rows = std::min(panel_rows_ * max_task_panels_, rows);
  return {.tasks = device::ceil_div(rows, task_rows), .task_rows = task_rows};
}

// Threads on one head wait for each other at every tile, so each gets its own while any is left.
std::shared_ptr<BackwardSchedule::Head> BackwardSchedule::choose_head() {
  std::shared_ptr<Head> fullest;
  if (!open_heads_.empty()) {
    fullest = std::ranges::max(open_heads_, {}, &Head::unclaimed_tasks);
  }
  if (next_sequence_ == sequences_.size()) return fullest;

  const Sequence& sequence = sequences_[next_sequence_];
  const std::int64_t sums = (sequence.keys.end - sequence.keys.begin) * sums_per_key_;
  if (fullest && (shares_sums_ || sums > kMaxUnsharedSums)) return fullest;

  const Partition partition = partition_of(sequence);
  open_heads_.push_back(std::make_shared<Head>(Head{
      .sequence = &sequence,
      .kv_head = next_kv_head_,
      .partition = partition,
      .unclaimed_tasks = partition.tasks,
      .unfinished_tasks = partition.tasks,
      .key_sums = std::make_unique_for_overwrite<Line[]>(device::ceil_div(sums, Line::kFloats))}));
  if (++next_kv_head_ == kv_heads_) {
    next_kv_head_ = 0;
    ++next_sequence_;
  }
  return open_heads_.back();
}

Claim::~Claim() {
  const std::scoped_lock lock(schedule_->mutex_);
  if (std::erase(schedule_->running_, this) > 0) schedule_->progressed_.notify_all();
}

std::int64_t Claim::task_rows() const { return schedule_->task_rows_; }

bool Claim::next(BackwardTask& task) {
  BackwardSchedule& schedule = *schedule_;
  std::unique_lock lock(schedule.mutex_);
  if (head_ && head_->unclaimed_tasks == 0) {
    lock.unlock();  // freeing the head's sums may take long
    head_.reset();
    lock.lock();
  }
  if (!head_) head_ = schedule.choose_head();
  if (!head_) return false;
  passed_ = 0;
  schedule.running_.push_back(this);

  // Late rows first: under a causal mask they take longest, and under a window they start furthest
  // on, so the next task seldom catches up.
  const Sequence& sequence = *head_->sequence;
  const auto [tasks, task_rows] = head_->partition;
  const std::int64_t index = --head_->unclaimed_tasks;
  const std::int64_t first_row = index * task_rows;
  task = {{.sequence = sequence,
           .kv_head = head_->kv_head,
           .first_row = first_row,
           .rows = std::min(task_rows, sequence.queries * schedule.group_ - first_row)},
          reinterpret_cast<float*>(head_->key_sums.get()),
          index == tasks - 1};
  if (index == 0) std::erase(schedule.open_heads_, head_);
  return true;
}

void Claim::await(std::int64_t key) {
  const auto is_in_the_way = [&](const Claim* older) {
    return older->passed_ < key && (schedule_->shares_sums_ || older->head_ == head_);
  };
  const auto& running = schedule_->running_;
  std::unique_lock lock(schedule_->mutex_);
  schedule_->progressed_.wait_polling(lock, [&] {
    return std::none_of(running.begin(), std::ranges::find(running, this), is_in_the_way);
  });
}

void Claim::await_all() { await(std::numeric_limits<std::int64_t>::max()); }

void Claim::pass(std::int64_t key) {
  const std::scoped_lock lock(schedule_->mutex_);
  passed_ = key;
  schedule_->progressed_.notify_all();
}

bool Claim::finish() {
  const std::scoped_lock lock(schedule_->mutex_);
  std::erase(schedule_->running_, this);
  schedule_->progressed_.notify_all();
  return --head_->unfinished_tasks == 0;
}

}  // namespace tileattn::cpu
