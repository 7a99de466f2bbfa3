#include <array>

#include "probe.hpp"

namespace tileattn::conformance {
namespace {

// The run is no power of two, and begins at an odd chunk on both sides.
const Probe<> kLoadBulk("load_bulk", {.shared_bytes = 512 + 8, .needs_hopper = true}, R"(
    const u32 words = ptx::shared_memory(), barrier = words + 512;
    ptx::store_shared(words + 16 * thread, Chunk{});
    if (thread == 0) ptx::init_mbarrier(barrier, 1);
    ptx::fence_shared_for_async();
    ptx::sync_block();
    if (thread == 0) {
      ptx::arrive_expecting(barrier, 400);
      ptx::load_bulk(words + 16, in_bytes + 48, 400, barrier);
    }
    ptx::wait_for_phase(barrier, 0);
    ptx::store_global(out_bytes + 16 * thread, ptx::load_shared(words + 16 * thread));
)");

TEST(Bulk, ALoadCopiesItsRunUnswizzledAndCountsItsBytes) {
  if (!kLoadBulk.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words in = distinct_words(kWarpWords);
  kLoadBulk.expect(in,
                   tabulate(kWarpWords, [&](int i) { return i >= 4 && i < 104 ? in[i + 8] : 0; }));
}

const Probe<> kStoreBulk("store_bulk", {.shared_bytes = 512, .needs_hopper = true}, R"(
    const u32 words = ptx::shared_memory();
    ptx::store_shared(words + 16 * thread, ptx::load_global(in_bytes + 16 * thread));
    ptx::fence_shared_for_async();
    ptx::sync_block();
    if (thread == 0) {
      ptx::store_bulk(out_bytes + 16, words + 48, 400);
      ptx::wait_for_bulk_reads();
    }
    ptx::sync_block();
    ptx::store_shared(words + 16 * thread, Chunk{});
    ptx::sync_block();
    if (thread == 0) ptx::wait_for_bulk_writes();
)");

TEST(Bulk, AStoreWritesItsRunAndIsDoneWithItsSourceOnceItHasRead) {
  if (!kStoreBulk.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words in = distinct_words(kWarpWords);
  kStoreBulk.expect(
      in, tabulate(kWarpWords, [&](int i) { return i >= 4 && i < 104 ? in[i + 8] : kUnwritten; }));
}

// In the order of their tickets, the first block stores its floats and the others add theirs. The
// ticket and the count follow the sums. A block waits only for blocks that have already started.
const Probe<float> kAddInTurn("add_in_turn",
                              {.blocks = 4, .threads = 1, .shared_bytes = 16, .needs_hopper = true},
                              R"(
    u32* const counts = reinterpret_cast<u32*>(out + 4);
    const u32 ticket = ptx::increment(counts), turn = ticket - 0xcdcdcdcd;
    ptx::store_shared(ptx::shared_memory(), ptx::load_global(in_bytes + 16 * turn));
    ptx::fence_shared_for_async();
    ptx::wait_for_signals(counts + 1, ticket);
    ptx::fence_global_for_async();
    if (turn == 0) {
      ptx::store_bulk(out_bytes, ptx::shared_memory(), 16);
    } else {
      ptx::add_bulk(out_bytes, ptx::shared_memory(), 16);
    }
    ptx::wait_for_bulk_writes();
    ptx::fence_global_for_async();
    ptx::signal(counts + 1);
)");

TEST(Bulk, AdditionsRoundToNearestEvenInTheOrderThatSignalsGiveThem) {
  if (!kAddInTurn.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  constexpr float kBig = 0x1p24F;  // from here on, floats are 2 apart
  const std::array<std::array<float, 4>, 4> turns{
      {{1, kBig, 1, kBig}, {2, 1, 1, 3}, {4, 1, kBig, 0}, {-0.5F, -kBig, -kBig, -kBig}}};
  std::vector<float> sums =
      kAddInTurn.run(tabulate<float>(16, [&](int i) { return turns[i / 4][i % 4]; }), 6);
  sums.resize(4);
  EXPECT_EQ(sums, (std::vector<float>{6.5F, 0, 2, 4}));
}

}  // namespace
}  // namespace tileattn::conformance
