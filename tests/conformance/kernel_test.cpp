#include "probe.hpp"

namespace tileattn::conformance {
namespace {

const Probe<> kIndices("indices", {.blocks = 3, .threads = 96}, R"(
    out[ptx::block_index() * kThreads + ptx::thread_index()] =
        1000 * ptx::afresh(ptx::block_index()) + ptx::thread_index_afresh();
)");

TEST(Kernel, NumbersThreadsWithinEachBlock) {
  kIndices.expect({}, tabulate(3 * 96, [](int i) { return 1000 * (i / 96) + i % 96; }));
}

// The host takes the remainder: the compiler would fold it to zero on the header's word.
const Probe<> kSharedAddress("shared_address", {.threads = 64, .shared_bytes = 16}, R"(
    out[thread] = ptx::shared_memory();
)");

TEST(Kernel, GivesAllThreadsOneAlignedSharedAddress) {
  const Words addresses = kSharedAddress.run({}, 64);
  EXPECT_EQ(addresses[0] % 1024, 0U);
  EXPECT_EQ(addresses, Words(64, addresses[0]));
}

// Two rounds, so that the barrier must hold back both early readers and early writers.
const Probe<> kSyncBlock("sync_block", {.blocks = 2, .threads = 128, .shared_bytes = 128 * 16}, R"(
    const int slot = ptx::block_index() * kThreads + thread;
    Chunk held = {{in[slot]}};
    for (int round = 0; round < 2; ++round) {
      ptx::store_shared(ptx::shared_memory() + 16 * thread, held);
      ptx::sync_block();
      held = ptx::load_shared(ptx::shared_memory() + 16 * ((thread + 45) % kThreads));
      if (thread < 64) {
        ptx::sync_roles();
      } else {
        ptx::sync_roles();
      }
    }
    out[slot] = held.pairs[0];
)");

TEST(Kernel, SyncBlockOrdersSharedMemoryBetweenWarps) {
  const Words in = distinct_words(2 * 128);
  kSyncBlock.expect(
      in, tabulate(2 * 128, [&](int i) { return in[i / 128 * 128 + (i + 2 * 45) % 128]; }));
}

const Probe<> kAnyThread("any_thread", {.blocks = 2, .threads = 96}, R"(
    out[ptx::block_index() * kThreads + thread] = ptx::any_thread(thread == in[ptx::block_index()]);
)");

TEST(Kernel, AnyThreadTellsTheWholeBlockOfOneVote) {
  kAnyThread.expect({96, 70}, tabulate(2 * 96, [](int i) { return i / 96; }));
}

constexpr int kLaunches = 8;

// Each launch lets the next start at once, and then takes its time over adding one. A load that
// came before the wait, even by the compiler's doing, would lose an addition, and so would one that
// found what the peek saw.
const Probe<> kChain("chain",
                     {.needs_hopper = true, .options = {.is_dependent = true}, .times = kLaunches},
                     R"(
    ptx::let_later_kernels_start();
    if (ptx::kHasDependentLaunch && ptx::peek_bits<4>(out_bytes + 4 * thread) == 12345) return;
    ptx::wait_for_earlier_kernels();
    const u32 before = ptx::load_bits<4>(out_bytes + 4 * thread);
    float one = static_cast<float>(in[0]);
    for (int step = 0; step < 10000; ++step) one = ptx::multiply(one, one);
    out[thread] = before + static_cast<u32>(one);
)");

TEST(Dependency, ADependentLaunchSeesEarlierWritesAfterItsWait) {
  if (!kChain.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  kChain.expect({1}, Words(kLanes, kUnwritten + kLaunches));
}

// No launch waits before its addition, which comes before it lets the next one start.
const Probe<> kSideBySide(
    "side_by_side", {.needs_hopper = true, .options = {.is_dependent = true}, .times = kLaunches},
    R"(
    ptx::fence_between_kernels();
    out[thread] = ptx::peek_bits<4>(out_bytes + 4 * thread) + in[0];
    ptx::fence_between_kernels();
    ptx::sync_block();
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
)");

TEST(Dependency, AFenceOnEachSideHandsWritesToAKernelThatHasNotWaited) {
  if (!kSideBySide.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  kSideBySide.expect({1}, Words(kLanes, kUnwritten + kLaunches));
}

const Probe<> kOrdinaryLaunch("ordinary_launch", {.needs_hopper = true}, R"(
    ptx::wait_for_earlier_kernels();
    ptx::let_later_kernels_start();
    out[thread] = in[thread];
)");

TEST(Dependency, AnOrdinaryLaunchPassesStraightThrough) {
  if (!kOrdinaryLaunch.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words in = distinct_words(kLanes);
  kOrdinaryLaunch.expect(in, in);
}

}  // namespace
}  // namespace tileattn::conformance
