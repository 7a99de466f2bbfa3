#include "probe.hpp"

namespace tileattn::conformance {
namespace {

constexpr int kBlocks = 6;
constexpr int kWarps = 3;

// The output is a ticket counter, a count of signals, and a chain that each warp extends by one
// link. A block's warps go in falling order. None waits for a block that has not started.
const Probe<> kRelay("relay", {.blocks = kBlocks, .threads = kWarps * kLanes, .shared_bytes = 4},
                     R"(
    if (thread == 0) ptx::store_shared(ptx::shared_memory(), ptx::increment(out) - 0xcdcdcdcd);
    ptx::sync_block();
    if (thread % 32 != 0) return;
    u32 ticket;
    ptx::load_shared(ptx::shared_memory(), ticket);
    const u32 turn = 3 * ticket + 2 - thread / 32;
    u32* const links = out + 2;
    ptx::wait_for_signals(out + 1, 0xcdcdcdcd + turn);
    links[turn] = turn == 0 ? 1 : 3 * links[turn - 1];
    ptx::signal(out + 1);
)");

TEST(Semaphore, WhoSeesASignalSeesTheWritesBeforeIt) {
  Words expected{kUnwritten + kBlocks, kUnwritten + kBlocks * kWarps, 1};
  for (int turn = 1; turn < kBlocks * kWarps; ++turn) expected.push_back(3 * expected.back());
  kRelay.expect({}, expected);
}

const Probe<> kSignalled("signalled", {.threads = 1}, R"(
    for (int i = 0; i < 3; ++i) ptx::signal(out);
    ptx::wait_for_signals(out, 0xcdcdcdcd + 2);
    ptx::wait_for_signals(out, 1);
)");

TEST(Semaphore, AWaitEndsAtAnyHigherCountAndChangesNothing) {
  kSignalled.expect({}, {kUnwritten + 3});
}

}  // namespace
}  // namespace tileattn::conformance
