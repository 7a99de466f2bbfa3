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

constexpr int kPairs = 3;
constexpr int kRounds = 5;

Launch in_clusters_of(int blocks) {
  return {.blocks = 2 * kPairs,
          .threads = 2 * kLanes,
          .shared_bytes = 16,
          .needs_hopper = true,
          .options = {.cluster = blocks}};
}

// Each round, every thread takes over the word of one in the other block and the other warp.
const Probe<> kSyncCluster("sync_cluster", in_clusters_of(2), R"(
    const int slot = ptx::block_index() * kThreads + thread;
    u32 held = in[slot];
    for (int round = 0; round < 3; ++round) {
      out[slot] = held + 1;
      ptx::sync_cluster();
      held = out[slot ^ (kThreads + 32)];
      ptx::sync_cluster();
    }
    out[slot] = held;
)");

TEST(Cluster, ItsBarrierOrdersMemoryBetweenNeighbouringBlocks) {
  if (!kSyncCluster.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  constexpr int kWords = 4 * kPairs * kLanes;
  const Words in = distinct_words(kWords);
  kSyncCluster.expect(in, tabulate(kWords, [&](int i) { return in[i ^ (3 * kLanes)] + 3; }));
}

const Probe<> kSyncAfterExits("sync_after_exits", in_clusters_of(2), R"(
    if (thread >= 32) return;
    ptx::sync_cluster();
    out[ptx::block_index()] = 1;
)");

TEST(Cluster, ItsBarrierDoesNotWaitForWarpsThatExited) {
  if (!kSyncAfterExits.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  kSyncAfterExits.expect({}, tabulate(2 * kPairs, [](int /*block*/) { return 1; }));
}

// Two threads take turns, and note the ticket that each turn drew. `in[0]` is the cluster's size:
// the two are in different blocks if there are two, and else in different warps.
constexpr std::string_view kTakeTurns = R"(
    const u32 blocks = in[0], rank = ptx::block_index() % blocks;
    const u32 player = thread / 32, barrier = ptx::shared_memory() + 8 * player;
    if (thread % 32 == 0) ptx::init_mbarrier(barrier, 1);
    ptx::sync_cluster();
    u32* const tickets = out + ptx::block_index() / blocks * 11;
    if (thread % 32 == 0 && player % blocks == rank) {
      for (int round = 0; round < 5; ++round) {
        ptx::wait_for_phase(barrier, (round + 1 - player) % 2);
        tickets[1 + 2 * round + player] = ptx::increment(tickets);
        ptx::arrive_in_block(barrier ^ 8, (1 - player) % blocks);
      }
    }
    ptx::sync_warp();
    ptx::sync_cluster();
)";
const Probe<> kTurnsInAPair("turns_in_a_pair", in_clusters_of(2), kTakeTurns);
const Probe<> kTurnsInABlock("turns_in_a_block", in_clusters_of(1), kTakeTurns);

void expect_turns(const Probe<>& probe, int blocks) {
  if (!probe.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  constexpr int kWords = 1 + 2 * kRounds;
  probe.expect({static_cast<u32>(blocks)}, tabulate(2 * kPairs / blocks * kWords, [](int i) {
                 return kUnwritten + (i % kWords == 0 ? 2 * kRounds : i % kWords - 1);
               }));
}

TEST(Cluster, AnArrivalReachesTheBlockOfThatRank) { expect_turns(kTurnsInAPair, 2); }

TEST(Cluster, ABlockLaunchedWithoutOneHasRankZero) { expect_turns(kTurnsInABlock, 1); }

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
