// The emulator notices each kind of mistake that it is there to notice.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <set>

#include "conformance/probe.hpp"
#include "cpp/runtime_support.hpp"

namespace tileattn::conformance {
namespace {

using runtime::ThrowsErrorWith;
using testing::Each;

constexpr u32 kPoison = 0xffffffff;

auto running(const Probe<>& probe) {
  return [&probe] { return probe.run(distinct_words(kChunkWords), kChunkWords); };
}

const Probe<> kSkipsABarrier("skips_a_barrier", {.threads = 96}, R"(
    if (thread < 32) ptx::sync_block();
    if (thread >= 80) ptx::sync_warp();
)");

TEST(Emulator, SaysWhoWaitsOnWhatInADeadlock) {
  EXPECT_THAT(
      running(kSkipsABarrier),
      ThrowsErrorWith("deadlock", "threads 0-31: waiting on the block's barrier at kernel.cu:",
                      "threads 32-79: exited", "threads 80-95: waiting on a warp's barrier"));
}

const Probe<> kDiverges("diverges", {}, R"(
    if (thread < 16) ptx::any_lane(true);
    else ptx::broadcast(1);
)");

TEST(Emulator, NoticesLanesAtDifferentInstructions) {
  EXPECT_THAT(running(kDiverges), ThrowsErrorWith("while lane", "vote", "shfl"));
}

const Probe<> kAccesses("accesses", {.threads = 1, .shared_bytes = 64}, R"(
    const int offset = static_cast<int>(in[1]);
    if (in[0] == 0) ptx::load_global(in_bytes + offset);
    if (in[0] == 1) ptx::store_global(out_bytes + offset, Chunk{});
    if (in[0] == 2) ptx::load_shared(ptx::shared_memory() + offset);
    if (in[0] == 3) ptx::store_shared(ptx::shared_memory() + offset, Chunk{});
    if (in[0] == 4) ptx::copy_async(ptx::shared_memory(), in_bytes + offset);
    if (in[0] == 5) ptx::copy_async(ptx::shared_memory() + offset, in_bytes);
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
)");

TEST(Emulator, ChecksBoundsAndAlignment) {
  for (u32 kind = 0; kind < 6; ++kind) {
    const auto at = [kind](int offset) {
      Words in(16);
      in[0] = kind;
      in[1] = offset;
      return [in] { return kAccesses.run(in, in.size()); };
    };
    SCOPED_TRACE(kind);
    EXPECT_NO_THROW(at(48)());
    EXPECT_THAT(at(64), ThrowsErrorWith("thread 0 of block 0 at kernel.cu:", "out of bounds"));
    EXPECT_THAT(at(-16), ThrowsErrorWith("out of bounds"));
    EXPECT_THAT(at(8), ThrowsErrorWith("not aligned to 16 bytes"));
  }
}

const Probe<> kReadsEarly("reads_early", {.threads = 1, .shared_bytes = 16}, R"(
    ptx::store_shared(ptx::shared_memory(), Chunk{});
    ptx::copy_async(ptx::shared_memory(), in_bytes);
    ptx::wait_for_copies<0>();  // not yet committed
    ptx::commit_copies();
    ptx::wait_for_copies<1>();
    ptx::sync_block();
    ptx::store_global(out_bytes, ptx::load_shared(ptx::shared_memory()));
    ptx::wait_for_copies<0>();
)");

TEST(Emulator, PoisonsACopysDestinationUntilItsWait) {
  EXPECT_THAT(running(kReadsEarly)(), Each(kPoison));
}

const Probe<> kNeverWaits("never_waits", {.threads = 1, .shared_bytes = 16}, R"(
    ptx::copy_async(ptx::shared_memory(), in_bytes);
)");

TEST(Emulator, NoticesACopyThatOutlivesItsThread) {
  EXPECT_THAT(running(kNeverWaits), ThrowsErrorWith("still in flight"));
}

const Probe<> kRaces("races", {.threads = 4 * kLanes}, "out[0] = thread / 32;");

/// The values that a race leaves in the first word. One seed must always leave the same.
std::set<u32> winners_over_seeds(const Probe<>& race) {
  std::set<u32> winners;
  for (int seed = 0; seed < 32; ++seed) {
    const runtime::ScopedVariable variable("EMULATOR_SEED", std::to_string(seed).c_str());
    const u32 winner = running(race)()[0];
    EXPECT_EQ(running(race)()[0], winner);
    winners.insert(winner);
  }
  return winners;
}

TEST(Emulator, TheSeedDecidesWhichWarpComesLast) {
  EXPECT_EQ(winners_over_seeds(kRaces).size(), 4);
}

/// A tensor of 16 rows of 128 bytes, of which the input holds only the first 8.
Launch with_map(runtime::LaunchOptions options, int blocks = 2) {
  return {.blocks = blocks,
          .threads = 1,
          .shared_bytes = 2048,
          .options = options,
          .tensor = runtime::BoxedTensor{nullptr, {64, 16, 1, 1, 1}, {128, 0, 0, 0}, 64, 8}};
}

/// The first words of the input tell the probe which mistake to make.
auto running(const Probe<>& probe, Words choices) {
  choices.resize(8 * 128 / sizeof(u32));
  return [&probe, choices] { return probe.run(choices, kChunkWords); };
}

constexpr std::string_view kReachesOver = R"(
    const u32 box = ptx::shared_memory(), barrier = box + 1024;
    const bool multicasts = in[0], other_initialises = in[1], other_exits = in[2];
    const bool is_other = ptx::block_index() == 1;
    if (!is_other || other_initialises) ptx::init_mbarrier(barrier, 1);
    if (is_other && other_exits) return;
    ptx::sync_cluster();
    if (!is_other && multicasts) ptx::multicast_box(box, arguments.map, {}, barrier);
    if (!is_other && !multicasts) ptx::arrive_in_block(barrier, 1);
    if (multicasts && (!is_other || other_initialises)) {
      ptx::arrive_expecting(barrier, 1024);
      ptx::wait_for_phase(barrier, 0);
    }
    ptx::sync_cluster();
)";
const Probe<> kReachesItsPartner("reaches_its_partner", with_map({.cluster = 2}), kReachesOver);
const Probe<> kHasNoPartner("has_no_partner", with_map({}, 1), kReachesOver);

TEST(Emulator, ChecksTheBlockThatAnArrivalOrAMulticastGoesTo) {
  for (const u32 multicasts : {0, 1}) {
    SCOPED_TRACE(multicasts);
    EXPECT_NO_THROW(running(kReachesItsPartner, {multicasts, 1, 0})());
    EXPECT_THAT(running(kReachesItsPartner, {multicasts, 0, 0}),
                ThrowsErrorWith("block 1 has not initialised an mbarrier"));
    EXPECT_THAT(running(kReachesItsPartner, {multicasts, 1, 1}),
                ThrowsErrorWith("thread 0 of block 0", "block 1 has exited"));
    EXPECT_THAT(running(kHasNoPartner, {multicasts, 1, 0}),
                ThrowsErrorWith("a cluster of 1 has no block of rank 1"));
  }
}

const Probe<> kOverwritesItsPartner("overwrites_its_partner", with_map({.cluster = 2}), R"(
    const u32 box = ptx::shared_memory(), barrier = box + 1024;
    ptx::init_mbarrier(barrier, 1);
    ptx::store_shared(box, Chunk{});
    ptx::fence_shared_for_async();
    ptx::sync_cluster();
    if (ptx::block_index() == 0) ptx::multicast_box(box, arguments.map, {}, barrier);
    ptx::sync_cluster();
    if (ptx::block_index() == 1) ptx::store_global(out_bytes, ptx::load_shared(box));
    if (in[0] == 1) return;
    ptx::arrive_expecting(barrier, 1024);
    ptx::wait_for_phase(barrier, 0);
)");

TEST(Emulator, PoisonsTheOtherBlockUntilItWaitsForAMulticast) {
  EXPECT_THAT(running(kOverwritesItsPartner, {0})(), Each(kPoison));
  EXPECT_THAT(running(kOverwritesItsPartner, {1}), ThrowsErrorWith("outlives its block"));
}

const Probe<> kSplitsAWarp("splits_a_warp", {}, R"(
    if (thread < 16) ptx::sync_cluster();
    else ptx::sync_cluster();
)");

TEST(Emulator, NoticesAWarpAtTwoClusterBarriers) {
  EXPECT_THAT(running(kSplitsAWarp), ThrowsErrorWith("cluster's barrier while lane"));
}

const Probe<> kRacesItsPartner("races_its_partner", {.blocks = 2, .options = {.cluster = 2}}, R"(
    ptx::sync_cluster();
    out[0] = ptx::block_index();
)");

TEST(Emulator, TheSeedDecidesWhichBlockOfAClusterComesLast) {
  EXPECT_EQ(winners_over_seeds(kRacesItsPartner).size(), 2);
}

const Probe<> kLeavesABlockOver("leaves_a_block_over", {.blocks = 3, .options = {.cluster = 2}},
                                "");

TEST(Emulator, RefusesTheClustersThatAGpuWould) {
  EXPECT_THAT(running(kLeavesABlockOver), ThrowsErrorWith("a refused call"));
  const runtime::ScopedVariable ampere("EMULATOR_CAPABILITY", "80");
  EXPECT_THAT(running(kRacesItsPartner), ThrowsErrorWith("a refused call"));
}

const Probe<> kDependent("is_dependent", with_map({.is_dependent = true}), R"(
    const u32 box = ptx::shared_memory(), barrier = box + 1024;
    ptx::prefetch_map(arguments.map);
    ptx::init_mbarrier(barrier, 1);
    if (ptx::block_index() < in[1]) ptx::wait_for_earlier_kernels();
    if (in[0] == 0) ptx::load_bits<4>(in_bytes);
    if (in[0] == 1) ptx::store_global(out_bytes, Chunk{});
    if (in[0] == 2) ptx::increment(out);
    if (in[0] == 3) ptx::copy_async(box, in_bytes);
    if (in[0] == 4) ptx::load_box(box, arguments.map, {}, barrier);
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::arrive_expecting(barrier, in[0] == 4 ? 1024 : 0);
    ptx::wait_for_phase(barrier, 0);
)");

TEST(Emulator, EachBlockOfADependentLaunchMustWaitBeforeItTouchesGlobalMemory) {
  for (u32 kind = 0; kind < 5; ++kind) {
    SCOPED_TRACE(kind);
    EXPECT_NO_THROW(running(kDependent, {kind, 2})());
    EXPECT_THAT(running(kDependent, {kind, 1}),
                ThrowsErrorWith("of block 1", "before its block has waited for earlier kernels"));
  }
}

const Probe<> kPeeks("peeks", {.blocks = 64, .threads = 1, .options = {.is_dependent = true}}, R"(
    const u32 early = ptx::peek_bits<4>(in_bytes);
    ptx::wait_for_earlier_kernels();
    out[ptx::block_index()] = (early == in[0]) + 2 * (ptx::peek_bits<4>(in_bytes) == in[0]);
)");

TEST(Emulator, APeekIsSometimesStaleUntilItsBlockHasWaited) {
  const Words found = kPeeks.run({1000}, 64);
  EXPECT_THAT(std::set(found.begin(), found.end()), testing::ElementsAre(2, 3));
}

const Probe<> kLoadsABox("loads_a_box", with_map({}), R"(
    const u32 box = ptx::shared_memory(), barrier = box + 1024;
    ptx::init_mbarrier(barrier, 1);
    ptx::arrive_expecting(barrier, 1024);
    ptx::load_box(box, arguments.map, {static_cast<int>(in[0]), static_cast<int>(in[1])}, barrier);
    ptx::wait_for_phase(barrier, 0);
)");

TEST(Emulator, ChecksWhatABoxReadsAndNotWhatItsMapSpans) {
  EXPECT_NO_THROW(running(kLoadsABox, {8, 0})());
  EXPECT_THAT(running(kLoadsABox, {8, 1}), ThrowsErrorWith("kernel.cu:", "out of bounds"));
  EXPECT_THAT(running(kLoadsABox, {4, 0}), ThrowsErrorWith("column 4 is not aligned"));
}

const Probe<> kReusesATile("reuses_a_tile",
                           {.threads = 32, .shared_bytes = 2048, .tensor = with_map({}).tensor}, R"(
    const u32 box = ptx::shared_memory(), barrier = box + 1024;
    u32 matrices[4];
    ptx::store_shared(box + 16 * thread, Chunk{});
    if (in[0]) ptx::fence_shared_for_async();
    if (in[1]) ptx::load_matrices(matrices, box + 16 * thread);
    ptx::sync_warp();
    if (thread != 0) return;
    ptx::init_mbarrier(barrier, 1);
    ptx::arrive_expecting(barrier, 1024);
    ptx::load_box(box, arguments.map, {8, 0}, barrier);
    ptx::wait_for_phase(barrier, 0);
)");

TEST(Emulator, ABoxMustNotOvertakeAPlainAccess) {
  EXPECT_NO_THROW(running(kReusesATile, {1, 0})());
  EXPECT_THAT(running(kReusesATile, {0, 0}), ThrowsErrorWith("without a fence"));
  EXPECT_THAT(running(kReusesATile, {1, 1}), ThrowsErrorWith("may overtake an ldmatrix"));
}

const Probe<> kSkipsAPhase("skips_a_phase", {.threads = 1, .shared_bytes = 8}, R"(
    const u32 barrier = ptx::shared_memory();
    ptx::init_mbarrier(barrier, 1);
    ptx::arrive(barrier);
    if (in[0] == 0) ptx::wait_for_phase(barrier, 0);
    ptx::arrive(barrier);
)");

TEST(Emulator, EachPhaseMustBeAwaitedBeforeTheNextBegins) {
  EXPECT_NO_THROW(running(kSkipsAPhase, {0})());
  EXPECT_THAT(running(kSkipsAPhase, {1}), ThrowsErrorWith("nobody waited for the last phase"));
}

const Probe<> kCopiesInBulk("copies_in_bulk", {.threads = 1, .shared_bytes = 1024}, R"(
    const u32 words = ptx::shared_memory(), barrier = words + 1016;
    const int bytes = static_cast<int>(in[2]);
    ptx::init_mbarrier(barrier, 1);
    ptx::store_shared(words, Chunk{});
    ptx::load_bulk(words + in[0], in_bytes + in[1], bytes, barrier);
    ptx::store_global(out_bytes, ptx::load_shared(words));
    ptx::arrive_expecting(barrier, bytes);
    ptx::wait_for_phase(barrier, 0);
)");

TEST(Emulator, ChecksABulkCopyAndPoisonsItsDestinationUntilTheWait) {
  EXPECT_THAT(running(kCopiesInBulk, {0, 992, 32})(), Each(kPoison));
  EXPECT_THAT(running(kCopiesInBulk, {0, 1008, 32}), ThrowsErrorWith("global", "out of bounds"));
  EXPECT_THAT(running(kCopiesInBulk, {1008, 0, 32}), ThrowsErrorWith("shared", "out of bounds"));
  EXPECT_THAT(running(kCopiesInBulk, {0, 8, 32}), ThrowsErrorWith("not aligned"));
  EXPECT_THAT(running(kCopiesInBulk, {0, 0, 24}), ThrowsErrorWith("no bulk copy has 24 bytes"));
}

const Probe<> kWritesInBulk("writes_in_bulk", {.threads = 1, .shared_bytes = 16}, R"(
    const bool fences = in[0], overwrites = in[1], waits = in[2];
    ptx::fence_shared_for_async();
    ptx::store_shared(ptx::shared_memory(), Chunk{});
    if (fences) ptx::fence_shared_for_async();
    ptx::store_bulk(out_bytes, ptx::shared_memory(), 16);
    if (overwrites) ptx::store_shared(ptx::shared_memory() + 12, 1);
    ptx::wait_for_bulk_reads();
    const u32 early = out[1];
    if (waits) ptx::wait_for_bulk_writes();
    out[0] = early;
)");

TEST(Emulator, ABulkWriteNeedsItsFenceAndItsSourceAndLandsAtItsWait) {
  EXPECT_EQ(running(kWritesInBulk, {1, 0, 1})(), (Words{kUnwritten, 0, 0, 0}));
  EXPECT_THAT(running(kWritesInBulk, {0, 0, 1}), ThrowsErrorWith("without a fence"));
  EXPECT_THAT(running(kWritesInBulk, {1, 1, 1}), ThrowsErrorWith("changed before its wait"));
  EXPECT_THAT(running(kWritesInBulk, {1, 0, 0}), ThrowsErrorWith("still in flight"));
}

const Probe<> kStoresABox("stores_a_box", with_map({}, 1), R"(
    const bool commits = in[1];
    ptx::store_box(arguments.map, {0, static_cast<int>(in[0]), 0, 0, 0}, ptx::shared_memory());
    if (commits) ptx::commit_box_stores();
    ptx::wait_for_bulk_writes();
)");

TEST(Emulator, AStoredBoxNeedsItsCommitAndACornerThatIsNotNegative) {
  EXPECT_NO_THROW(running(kStoresABox, {0, 1})());
  EXPECT_THAT(running(kStoresABox, {0, 0}), ThrowsErrorWith("still in flight"));
  EXPECT_THAT(running(kStoresABox, {~0U, 1}), ThrowsErrorWith("negative"));
  EXPECT_THAT(running(kStoresABox, {4, 1}), ThrowsErrorWith("out of bounds"));
}

const Probe<> kMultipliesStores("multiplies_stores", {.threads = 128, .shared_bytes = 8192}, R"(
    const u32 tile = ptx::shared_memory();
    for (int at = 16 * thread; at < 8192; at += 2048) ptx::store_matrices(tile + at, {0, 0, 0, 0});
    if (thread != in[0]) ptx::fence_shared_for_async();
    ptx::sync_block();
    const u64 descriptor = tile / 16 | u64{64} << 32 | u64{1} << 62;
    float c[4][4] = {};
    ptx::fence_wgmma();
    ptx::wgmma<Element::bf16>(c, descriptor, descriptor, 0);
    ptx::commit_wgmma();
    ptx::wait_for_wgmma<0>();
)");

TEST(Emulator, EachThreadThatStoredAnOperandMustFence) {
  EXPECT_NO_THROW(running(kMultipliesStores, {128})());
  EXPECT_THAT(running(kMultipliesStores, {64}), ThrowsErrorWith("thread 64 has written without"));
}

const Probe<> kDiscards("discards", {.threads = 1}, "ptx::discard_global(out_bytes + in[0]);");

TEST(Emulator, PoisonsADiscardedLine) {
  kDiscards.expect({128}, tabulate(96, [](int i) { return i / 32 == 1 ? kPoison : kUnwritten; }));
  EXPECT_THAT([] { return kDiscards.run({64}, 96); }, ThrowsErrorWith("not aligned to 128 bytes"));
}

const Probe<> kWaitsForALaterBlock("waits_for_a_later_block", {.blocks = 2, .threads = 1}, R"(
    ptx::signal(out);
    ptx::wait_for_signals(out, 0xcdcdcdcd + 2);
)");

TEST(Emulator, AWaitForABlockThatHasNotStartedIsADeadlock) {
  EXPECT_THAT(running(kWaitsForALaterBlock), ThrowsErrorWith("deadlock", "waiting on a signal"));
}

const Probe<> kLoadsPairs("loads_pairs", {.shared_bytes = 4096}, R"(
    float first, second;
    ptx::load_shared(ptx::shared_memory() + thread / in[0] * in[1], first, second);
)");

TEST(Emulator, ServesEightBytesALaneToHalfAWarpAtATime) {
  void* const emulator = dlopen(std::getenv("TILEATTN_DRIVER"), RTLD_NOW);
  const auto conflicts = [&](u32 lanes_per_address, u32 stride) {
    running(kLoadsPairs, {lanes_per_address, stride})();
    return reinterpret_cast<long (*)()>(dlsym(emulator, "emulator_bank_conflicts"))();
  };
  EXPECT_EQ(conflicts(1, 8), 0);
  EXPECT_EQ(conflicts(1, 16), 2);
  EXPECT_EQ(conflicts(1, 128), 30);
  EXPECT_EQ(conflicts(16, 128), 0);
}

}  // namespace
}  // namespace tileattn::conformance
