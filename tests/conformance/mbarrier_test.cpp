#include "probe.hpp"

namespace tileattn::conformance {
namespace {

constexpr int kHandOvers = 5;

// One slot between a producer and two consumers. Each must see every value, and see it once.
const Probe<> kHandOver("hand_over",
                        {.threads = 3 * kLanes, .shared_bytes = 32, .needs_hopper = true}, R"(
    const u32 slot = ptx::shared_memory(), full = slot + 16, empty = slot + 24;
    if (thread == 0) {
      ptx::init_mbarrier(full, 1);
      ptx::init_mbarrier(empty, 2);
    }
    ptx::sync_block();
    if (thread % 32 != 0) return;
    for (int round = 0; round < out_count / 2; ++round) {
      if (thread == 0) {
        ptx::wait_for_phase(empty, (round + 1) % 2);
        ptx::store_shared(slot, Chunk{{in[round]}});
        ptx::arrive(full);
      } else {
        ptx::wait_for_phase(full, round % 2);
        out[2 * round + thread / 32 - 1] = ptx::load_shared(slot).pairs[0];
        for (int turn = 0; turn < 3; ++turn) ptx::arrive_if(turn == round % 3, empty);
      }
    }
)");

TEST(Mbarrier, PhasesAlternateAndCountTheirArrivals) {
  if (!kHandOver.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words in = distinct_words(kHandOvers);
  kHandOver.expect(in, tabulate(2 * kHandOvers, [&](int i) { return in[i / 2]; }));
}

}  // namespace
}  // namespace tileattn::conformance
