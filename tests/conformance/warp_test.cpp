// Each probe has several warps, which must not hear one another.
#include "probe.hpp"

namespace tileattn::conformance {
namespace {

int first_of_warp(int thread) { return thread - thread % kLanes; }

// The warps take one and two rounds, so a barrier for the whole block would not do.
const Probe<> kSyncWarp("sync_warp", {.threads = kTwoWarps, .shared_bytes = kTwoWarps * 16}, R"(
    const int warp = thread / 32;
    Chunk held = {{in[thread]}};
    for (int round = 0; round <= warp; ++round) {
      ptx::store_shared(ptx::shared_memory() + 16 * thread, held);
      ptx::sync_warp();
      held = ptx::load_shared(ptx::shared_memory() + 16 * (32 * warp + (thread + 5) % 32));
      ptx::sync_warp();
    }
    out[thread] = held.pairs[0];
)");

TEST(Warp, SyncWarpOrdersSharedMemoryBetweenLanes) {
  const Words in = distinct_words(kTwoWarps);
  kSyncWarp.expect(in, tabulate(kTwoWarps, [&](int thread) {
                     const int rounds = thread / kLanes + 1;
                     return in[first_of_warp(thread) + (thread + 5 * rounds) % kLanes];
                   }));
}

const Probe<float> kShuffleXor("shuffle_xor", {.threads = kTwoWarps}, R"(
    for (int lane_bits = 0; lane_bits < 32; ++lane_bits) {
      out[lane_bits * kThreads + thread] = ptx::shuffle_xor(in[thread], lane_bits);
    }
)");

TEST(Warp, ShuffleXorReadsThePartnerForEveryMask) {
  const auto in = tabulate<float>(kTwoWarps, [](int thread) { return 0.25 * thread - 3; });
  kShuffleXor.expect(in, tabulate<float>(kLanes * kTwoWarps, [&](int i) {
                       return in[(i % kTwoWarps) ^ (i / kTwoWarps)];
                     }));
}

const Probe<> kBroadcast("broadcast", {.threads = kTwoWarps}, R"(
    out[thread] = ptx::broadcast(in[thread]);
    out[kThreads + thread] = ptx::broadcast(in[thread], 30 + thread / 32);
)");

TEST(Warp, BroadcastReadsLaneZeroOrTheOneThatIsNamed) {
  const Words in = distinct_words(kTwoWarps);
  kBroadcast.expect(in, tabulate(2 * kTwoWarps, [&](int i) {
                      const int thread = i % kTwoWarps;
                      return in[first_of_warp(thread) + (i < kTwoWarps ? 0 : 30 + thread / kLanes)];
                    }));
}

const Probe<> kReductions("reductions", {.threads = kTwoWarps}, R"(
    const int own = static_cast<int>(in[thread]);
    out[thread] = ptx::sum_of_lanes(own);
    out[kThreads + thread] = ptx::min_of_lanes(own);
    out[2 * kThreads + thread] = ptx::max_of_lanes(own);
)");

TEST(Warp, ReductionsAreSignedAndReachAllLanes) {
  // The warps hold -20 to 11 and 12 to 43, shuffled.
  const Words in = tabulate(kTwoWarps, [](int thread) { return (thread ^ 21) - 20; });
  const int of_warps[] = {-144, 880, -20, 12, 11, 43};
  kReductions.expect(in, tabulate(3 * kTwoWarps, [&](int i) { return of_warps[i / kLanes]; }));
}

const Probe<> kAnyLane("any_lane", {.threads = kTwoWarps}, R"(
    for (int i = thread; i < out_count; i += kThreads) {
      const u32 voters = in[i / 32];
      out[i] = ptx::any_lane(((voters >> (i % 32)) & 1) != 0);
    }
)");

TEST(Warp, AnyLaneTellsAllLanesOfOneVote) {
  // A row for each round, a column for each warp.
  const Words voters = {0,          0,           //
                        1,          0,           //
                        0,          1U << 31,    //
                        0xffffffff, 0x00010100,  //
                        0,          0};
  const int count = static_cast<int>(voters.size()) * kLanes;
  kAnyLane.expect(voters, tabulate(count, [&](int i) { return voters[i / kLanes] != 0; }));
}

constexpr int kGroup = 4 * kLanes;

const Probe<> kAnyNamed("any_named", {.threads = 2 * kGroup}, R"(
    out[thread] = ptx::any_named(5 + thread / 128, 128, thread == in[0]);
)");

TEST(Warpgroup, AVoteAtANamedBarrierReachesItsOwnThreadsOnly) {
  for (const unsigned voter : {0U, 97U, 200U, 999U}) {
    kAnyNamed.expect(Words{voter}, tabulate(2 * kGroup, [&](unsigned i) {
                       return i / kGroup == voter / kGroup;
                     }));
  }
}

// 384 threads start with 168 registers each. The third group takes no part in the barrier.
const Probe<> kRoles("roles",
                     {.threads = 3 * kGroup, .shared_bytes = kGroup * 16, .needs_hopper = true}, R"(
    const u32 group = ptx::broadcast(thread / 128);
    if (group == 0) {
      ptx::shrink_registers_to<24>();
      ptx::store_shared(ptx::shared_memory() + 16 * thread, Chunk{{in[thread]}});
      ptx::arrive_named(3, 256);
    } else {
      ptx::grow_registers_to<240>();
      if (group == 2) return;
      ptx::sync_named(3, 256);
      out[thread - 128] = ptx::load_shared(ptx::shared_memory() + 16 * (255 - thread)).pairs[0];
    }
)");

TEST(Warpgroup, ANamedBarrierWaitsForThoseWhoOnlyArrive) {
  if (!kRoles.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words in = distinct_words(kGroup);
  kRoles.expect(in, Words(in.rbegin(), in.rend()));
}

}  // namespace
}  // namespace tileattn::conformance
