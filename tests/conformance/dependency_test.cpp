#include "probe.hpp"

namespace tileattn::conformance {
namespace {

constexpr int kLaunches = 8;

// Each launch lets the next start at once, and then takes its time over adding one. A load that
// came before the wait, even by the compiler's doing, would lose an addition, and so would one that
// found what the peek saw.
const Probe<> kChain("chain",
                     {.needs_hopper = true, .options = {.is_dependent = true}, .times = kLaunches},
                     R"(
    ptx::let_later_kernels_start();
    if (ptx::kMayStartEarly && ptx::peek_bits<4>(out_bytes + 4 * thread) == 12345) return;
    ptx::wait_for_earlier_kernels();
    const u32 before = ptx::load_bits<4>(out_bytes + 4 * thread);
    float one = static_cast<float>(in[0]);
    for (int step = 0; step < 10000; ++step) one = ptx::multiply(one, one);
    out[thread] = before + static_cast<u32>(one);
)");

TEST(Dependency, AKernelThatStartsEarlySeesEarlierWritesAfterItsWait) {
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
