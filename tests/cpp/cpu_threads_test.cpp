#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <new>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/backward_schedule.hpp"
#include "cpu/schedule.hpp"
#include "cpu_call.hpp"
#include "util/threads.hpp"

namespace tileattn::cpu::test {
namespace {

constexpr Spec kWorthManyThreads{
    .seq_q = 333, .seq_k = 700, .heads = 3, .dim = 40, .causal = true, .scale = 0.2};

/// Returns only if that many threads really take part.
void meet(int threads) {
  std::latch everyone(threads);
  run_on_threads(threads, [&] { everyone.arrive_and_wait(); });
}

/// Runs `body` in a forked child, and gives its wait status: 0 if it returned true.
template <class Body>
int status_of_child(Body body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);  // turns a deadlock into a failure
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST(CpuThreads, GiveTheSameBitsAtAnyCount) {
  ASSERT_EQ(Schedule(Call(kWorthManyThreads).problem(), kLikeAvx512, 16).threads(), 16);
  for (const InstructionSet* isa : supported_instruction_sets()) {
    // A window makes each task begin at another key.
    for (const Window window : {Window{}, Window{.left = 301}}) {
      const auto bits = [&](int threads) {
        Call call(kWorthManyThreads);
        call.options.window = window;
        call.options.batch_invariant = true;
        call.run(*isa, threads);
        return std::pair(call.out.bytes(), call.lse.bytes());
      };
      const auto alone = bits(1);
      for (const int threads : {2, 3, 7, 16}) {
        EXPECT_TRUE(bits(threads) == alone) << isa->name << ", " << threads;
      }
    }
  }
}

TEST(CpuThreads, AreNotWokenForATinyCall) {
  const Call call({.seq_q = 16, .seq_k = 16, .heads = 4, .kv_heads = 4, .dim = 64});
  EXPECT_EQ(Schedule(call.problem(), fastest(), 16).threads(), 1);
}

TEST(CpuThreads, GetLargerTasksRatherThanSeveralTinyOnes) {
  InstructionSet isa = kLikeAvx512;
  isa.panel_rows = 32;
  isa.max_task_rows = 1024;
  const Call call({.seq_q = 512, .seq_k = 512, .heads = 8, .kv_heads = 8, .dim = 128});
  EXPECT_EQ(Schedule(call.problem(), isa, 16).task_rows(), 128);
  EXPECT_EQ(Schedule(call.problem(), isa, 64).threads(), 64);
}

/// The KV heads of the tasks that two threads get, if they take turns.
std::vector<std::int64_t> backward_heads(std::int64_t seq_k, bool shares_bias) {
  const Problem problem{.device = {},
                        .batch = 1,
                        .seq_q = 2 * std::int64_t{kLikeAvx512.max_backward_task_rows},
                        .seq_k = seq_k,
                        .heads = 3,
                        .kv_heads = 3,
                        .dim = 64,
                        .dim_v = 64};
  BackwardSchedule schedule(problem, kLikeAvx512, shares_bias, 2);
  std::array claims{Claim(schedule), Claim(schedule)};
  std::vector<std::int64_t> heads;
  for (BackwardTask task{}; claims.at(heads.size() % 2).next(task);) {
    claims.at(heads.size() % 2).finish();
    heads.push_back(task.kv_head);
  }
  return heads;
}

TEST(CpuThreads, KeepToTheirOwnKvHeadsInTheBackwardWhileAnyIsLeft) {
  EXPECT_EQ(backward_heads(2048, false), (std::vector<std::int64_t>{0, 1, 0, 1, 2, 2}));
}

TEST(CpuThreads, ShareKvHeadsThatAreLongOrHaveOneBias) {
  const std::vector<std::int64_t> in_order{0, 0, 1, 1, 2, 2};
  EXPECT_EQ(backward_heads(1 << 14, false), in_order);
  EXPECT_EQ(backward_heads(2048, true), in_order);
}

TEST(CpuThreads, ServeManyCallersAtOnce) {
  const Call alone(kWorthManyThreads);
  alone.run(fastest(), 1);

  std::vector<std::jthread> callers(6);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int repeat = 0; repeat < 5; ++repeat) {
        const Call call(kWorthManyThreads);
        call.run(fastest(), 4);
        EXPECT_TRUE(call.out.bytes() == alone.out.bytes());
      }
    });
  }
}

TEST(CpuThreads, PassAWorkersExceptionToTheCallerAndCarryOn) {
  const std::thread::id caller = std::this_thread::get_id();
  std::latch everyone(3);
  const auto fail_in_workers = [&] {
    everyone.arrive_and_wait();
    if (std::this_thread::get_id() != caller) throw std::bad_alloc();
  };
  EXPECT_THROW(run_on_threads(3, fail_in_workers), std::bad_alloc);
  meet(3);
}

[[noreturn]] void work_for_ever() {
  while (true) poll_interrupt();
}

TEST(CpuThreads, AllStopWhenOneFails) {
  std::latch everyone(3);
  std::atomic<int> arrivals = 0;
  const auto work = [&] {
    everyone.arrive_and_wait();
    if (++arrivals == 3) throw std::bad_alloc();
    work_for_ever();
  };
  EXPECT_THROW(run_on_threads(3, work), std::bad_alloc);
}

/// While it lives, the first interrupt check stops a call.
class CpuInterrupt : public testing::Test {
 protected:
  CpuInterrupt() {
    set_interrupt_check([] { throw std::range_error("interrupted"); });
  }
  ~CpuInterrupt() override { set_interrupt_check(nullptr); }

  [[nodiscard]] bool is_caller() const { return std::this_thread::get_id() == caller_; }

 private:
  std::thread::id caller_ = std::this_thread::get_id();
};

TEST_F(CpuInterrupt, ReachesACallerWhoWaitsForItsWorkers) {
  std::latch everyone(3);
  const auto work = [&] {
    everyone.arrive_and_wait();
    if (!is_caller()) work_for_ever();
  };
  EXPECT_THROW(run_on_threads(3, work), std::range_error);
  meet(3);
}

TEST_F(CpuInterrupt, ReachesBackwardTasksThatWaitForOlderOnes) {
  const Call call({.seq_q = 1000, .seq_k = 10, .heads = 1, .kv_heads = 1, .dim = 8});
  BackwardSchedule schedule(call.problem(), kLikeAvx512, false, 3);
  std::latch has_oldest_task(1);
  std::atomic<int> helpers = 0;
  const auto work = [&] {
    const bool is_oldest = !is_caller() && ++helpers == 1;
    if (!is_oldest) has_oldest_task.wait();
    Claim claim(schedule);
    BackwardTask task{};
    ASSERT_TRUE(claim.next(task));
    if (is_oldest) has_oldest_task.count_down();
    claim.await(1);
    work_for_ever();
  };
  EXPECT_THROW(run_on_threads(3, work), std::range_error);
}

TEST_F(CpuInterrupt, IsNotCheckedInAShortCall) {
  run_on_threads(1, [] {});
  std::this_thread::sleep_for(std::chrono::milliseconds(250));
  EXPECT_NO_THROW(run_on_threads(1, poll_interrupt));
}

TEST(CpuThreads, WorkInAChildForkedDuringAnotherThreadsCalls) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "a fork can leave ASan's own allocator locked";
#endif
  const Call parents(kWorthManyThreads);
  const Call childs(kWorthManyThreads);
  parents.run(fastest(), 4);

  // Empty work keeps the pool's mutex held for much of the time.
  std::atomic<bool> done = false;
  std::thread busy([&] {
    while (!done) run_on_threads(4, [] {});
  });
  const auto child = [&] {
    meet(4);
    childs.run(fastest(), 4);
    return childs.out.bytes() == parents.out.bytes();
  };
  for (int repeat = 0; repeat < 20; ++repeat) EXPECT_EQ(status_of_child(child), 0);
  done = true;
  busy.join();
}

TEST(CpuThreads, WorkDuringExitAndDoNotHoldItUp) {
  std::fflush(nullptr);  // or the child would print what is buffered again
  const auto exit_after_use = []() -> bool {
    std::atexit([] { meet(4); });
    meet(4);
    std::exit(0);
  };
  EXPECT_EQ(status_of_child(exit_after_use), 0);
}

}  // namespace
}  // namespace tileattn::cpu::test
