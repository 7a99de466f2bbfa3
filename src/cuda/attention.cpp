#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <tuple>

#include "cuda/backend.hpp"
#include "cuda/common/arguments.hpp"
#include "cuda/common/block_lists.hpp"
#include "cuda/families.hpp"
#include "cuda/plan.hpp"
#include "util/threads.hpp"

namespace tileattn::cuda {
namespace {

/// Collects the calls that run while it exists.
class CallLog {
 public:
  CallLog() {
    const std::scoped_lock lock(mutex);
    next_ = first.exchange(this);
  }
  CallLog(const CallLog&) = delete;
  CallLog& operator=(const CallLog&) = delete;
  ~CallLog() {
    const std::scoped_lock lock(mutex);
    std::atomic<CallLog*>* link = &first;
    while (link->load() != this) link = &link->load()->next_;
    link->store(next_);
  }

  static void note(const ProblemShape& shape, const Plan& plan, const runtime::Gpu& gpu,
                   const KernelChoice& choice) {
    if (first.load(std::memory_order_relaxed) == nullptr) return;
    const std::scoped_lock lock(mutex);
    for (CallLog* log = first; log != nullptr; log = log->next_)
      log->calls_.push_back({shape, plan, gpu, choice});
  }

  [[nodiscard]] std::vector<LoggedCall> calls() const {
    const std::scoped_lock lock(mutex);
    return calls_;
  }

 private:
  static inline std::mutex mutex;
  static inline std::atomic<CallLog*> first = nullptr;

  std::atomic<CallLog*> next_;
  std::vector<LoggedCall> calls_;
};

/// The size is that for the whole GPU. Any part of it needs no more, except to split tiles.
std::size_t workspace_of(ProblemShape shape, int gpu, const KernelChoice& choice) {
  shape.has_workspace = true;
  // A caller may ask first, and then pad the heads.
  return plan(shape.padded(), runtime::gpu(gpu), choice)->workspace_bytes;
}

/// Each new function compiles several kernels, so those that are missing do so side by side.
void load_kernels(const Plan& plan, const runtime::Gpu& gpu) {
  const auto is_missing = [&](const Launch& launch) { return launch.kernel.find(gpu) == nullptr; };
  const auto load = [&](int index) { std::ignore = plan.launches[index].kernel.load(gpu); };
  const auto count = static_cast<int>(plan.launches.size());
  if (plan.shape.programs && std::ranges::any_of(plan.launches, is_missing))
    return run_in_parallel(count, load, {});
  for (int index = 0; index < count; ++index) load(index);
}

void enqueue_with_functions(const Plan& plan, const Call& call) {
  const device::FunctionArguments functions = function_arguments(plan, call);
  for (const Launch& launch : plan.launches) {
    const std::span trailer(&functions, launch.kernel.programs ? 1 : 0);
    launch.enqueue(launch.kernel.load(call.stream.gpu()).followed_by(std::as_bytes(trailer)), call);
  }
}

void run(const Plan& plan, const Problem& problem, const runtime::Stream& stream) {
  // Whatever can fail does so before the first launch.
  if (plan.config) require_runnable(*plan.config, stream.gpu());
  load_kernels(plan, stream.gpu());
  const auto counter = plan.needs_counter ? stream.counter() : runtime::CounterLease{};

  Call call{problem, forward_arguments(problem, plan.shape), stream, counter.address};
  if (plan.counts_sequences) call.arguments.ragged.used_sequences = call.workspace();
  if (plan.shape.programs) {
    enqueue_with_functions(plan, call);
  } else {
    for (const Launch& launch : plan.launches)
      launch.enqueue(launch.kernel.load(stream.gpu()), call);
  }
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem, const KernelChoice& choice) {
  const ProblemShape given = shape_of(problem);
  // A caller may ask first, and then copy the tensors.
  ProblemShape copied = given;
  copied.has_tma_strides = copied.has_numbered_rows = true;
  const std::size_t bytes = workspace_of(copied, problem.device.index, choice);
  // As they are, they may need another family, whose lists are larger.
  if (!given.features.mask_mod || given == copied) return bytes;
  return std::max(bytes, workspace_of(given, problem.device.index, choice));
}

std::size_t workspace_bytes(const BackwardProblem& problem, const KernelChoice& choice) {
  return problem.empty() ? 0 : workspace_of(shape_of(problem), problem.device.index, choice);
}

void attention(const Problem& problem, const KernelChoice& choice, void* stream) {
  const runtime::Stream current(problem.device.index, stream);
  ProblemShape shape = shape_of(problem);
  auto found = plan(shape, current.gpu(), choice);
  if (found->workspace_bytes > problem.workspace_bytes) {  // a green context may split otherwise
    shape.has_workspace = false;
    found = plan(shape, current.gpu(), choice);
  }
  run(*found, problem, current);
  CallLog::note(shape, *found, current.gpu(), choice);
}

void backward(const BackwardProblem& problem, const KernelChoice& choice, void* stream) {
  const runtime::Stream current(problem.device.index, stream);
  const ProblemShape shape = shape_of(problem);
  const auto found = plan(shape, current.gpu(), choice);
  run(*found, problem, current);
  CallLog::note(shape, *found, current.gpu(), choice);
}

void classify_blocks(const ClassifyProblem& problem, void* stream) {
  classify_blocks(problem, runtime::Stream(problem.device.index, stream));
}

std::vector<LoggedCall> logged_calls(const std::function<void()>& work) {
  CallLog log;  // NOLINT(misc-const-correctness): other threads add to it
  work();
  return log.calls();
}

}  // namespace tileattn::cuda
