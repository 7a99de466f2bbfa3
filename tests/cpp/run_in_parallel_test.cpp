#include "util/threads.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <thread>
#include <vector>

namespace tileattn {
namespace {

TEST(RunInParallel, RunsEachOnceAndReportsOnTheCallersThread) {
  std::vector<int> runs(100);
  std::vector<int> reports;
  run_in_parallel(
      100, [&](int index) { ++runs[index]; },
      [&, caller = std::this_thread::get_id()](int done, int total) {
        EXPECT_EQ(std::this_thread::get_id(), caller);
        EXPECT_EQ(total, 100);
        reports.push_back(done);
      });
  EXPECT_THAT(runs, testing::Each(1));
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.front(), 0);
  EXPECT_EQ(reports.back(), 100);
}

TEST(RunInParallel, PassesOnATasksException) {
  const auto task = [](int index) {
    if (index == 7) throw std::range_error("seven");
  };
  EXPECT_THROW(run_in_parallel(20, task, {}), std::range_error);
}

TEST(RunInParallel, ProgressCanStopItWhileNoTaskFinishes) {
  std::atomic<bool> stopped = false;
  int calls = 0;
  const auto progress = [&](int /*done*/, int /*total*/) {
    if (++calls < 2) return;
    stopped = true;
    stopped.notify_all();
    throw std::range_error("enough");
  };
  EXPECT_THROW(run_in_parallel(1, [&](int) { stopped.wait(false); }, progress), std::range_error);
}

TEST(RunInParallel, StartsNoTaskAfterAFailure) {
  std::atomic<int> started = 0;
  const auto task = [&](int index) {
    ++started;
    if (index == 0) throw std::range_error("first");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  };
  EXPECT_THROW(run_in_parallel(100'000, task, {}), std::range_error);
  EXPECT_LT(started, 100'000);
}

TEST(RunInParallel, OfNoTasksReportsOnce) {
  int reports = 0;
  run_in_parallel(0, [](int) { FAIL(); }, [&](int, int) { ++reports; });
  EXPECT_EQ(reports, 1);
}

}  // namespace
}  // namespace tileattn
