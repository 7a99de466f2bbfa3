// The ISA says when a copy must have arrived, but not when it must not have. So each probe reads
// at the earliest legal moment.
#include "probe.hpp"

namespace tileattn::conformance {
namespace {

constexpr int kStageWords = kTwoWarps * kChunkWords;
constexpr Launch kOneStage = {.threads = kTwoWarps, .shared_bytes = 4 * kStageWords};
constexpr Launch kThreeStages = {.threads = kTwoWarps, .shared_bytes = 3 * 4 * kStageWords};

const Probe<> kCopy("copy_async", kOneStage, R"(
    ptx::copy_async(ptx::shared_memory() + 16 * thread, in_bytes + 16 * thread);
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::sync_block();
    const int other = kThreads - 1 - thread;
    ptx::store_global(out_bytes + 16 * other, ptx::load_shared(ptx::shared_memory() + 16 * other));
)");

TEST(AsyncCopy, ReachesOtherWarpsAfterAWaitAndABarrier) {
  const Words in = distinct_words(kStageWords);
  kCopy.expect(in, in);
}

const Probe<> kCopyAndArrive(
    "arrive_after_copies",
    {.threads = kTwoWarps, .shared_bytes = 4 * kStageWords + 8, .needs_hopper = true}, R"(
    const u32 barrier = ptx::shared_memory() + 16 * kThreads;
    if (thread == 0) ptx::init_mbarrier(barrier, kThreads);
    ptx::sync_block();
    ptx::copy_async(ptx::shared_memory() + 16 * thread, in_bytes + 16 * thread);
    ptx::arrive_after_copies(barrier);
    ptx::wait_for_phase(barrier, 0);
    const int other = kThreads - 1 - thread;
    ptx::store_global(out_bytes + 16 * other, ptx::load_shared(ptx::shared_memory() + 16 * other));
)");

TEST(AsyncCopy, ReachesOtherWarpsThroughAnMbarrierThatCountsEachThreadOnce) {
  const Words in = distinct_words(kStageWords);
  kCopyAndArrive.expect(in, in);
}

const Probe<> kCopyOrZero("copy_async_or_zero", kOneStage, R"(
    const u32 slot = ptx::shared_memory() + 16 * thread;
    ptx::store_shared(slot, Chunk{{1, 2, 3, 4}});
    ptx::sync_block();
    const char* from = thread % 3 == 2 ? nullptr : in_bytes + 16 * thread;
    ptx::copy_async_or_zero(slot, from, thread % 3 == 0);
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::store_global(out_bytes + 16 * thread, ptx::load_shared(slot));
)");

TEST(AsyncCopy, WritesZerosWithoutReadingWhatDoesNotExist) {
  const Words in = distinct_words(kStageWords);
  kCopyOrZero.expect(
      in, tabulate(kStageWords, [&](int i) { return i / kChunkWords % 3 == 0 ? in[i] : 0; }));
}

const Probe<> kCopyWord("copy_word_or_zero", kOneStage, R"(
    const u32 slot = ptx::shared_memory() + 16 * thread;
    ptx::store_shared(slot, Chunk{{1, 2, 3, 4}});
    ptx::sync_block();
    ptx::copy_word_or_zero(slot + 4, in_bytes + 4 * thread, true);
    ptx::copy_word_or_zero(slot + 12, nullptr, false);
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    ptx::store_global(out_bytes + 16 * thread, ptx::load_shared(slot));
)");

TEST(AsyncCopy, ACopyOfOneWordLeavesItsNeighbours) {
  const Words in = distinct_words(kTwoWarps);
  kCopyWord.expect(in, tabulate(kStageWords, [&](int i) {
                     return Words{1, in[i / kChunkWords], 3, 0}[i % kChunkWords];
                   }));
}

// The stage is the same for the whole warp, which tempts the compiler to keep it apart.
const Probe<> kCopyOnce("copy_once_or_zero", kThreeStages, R"(
#pragma unroll 1
    for (int stage = 0; stage < out_count / (4 * kThreads); ++stage) {
      const int own = 16 * (stage * kThreads + thread);
      const u32 slot = ptx::shared_memory() + stage % 3 * 16 * kThreads + 16 * thread;
      ptx::store_shared(slot, Chunk{{1, 2, 3, 4}});
      ptx::sync_block();
      ptx::copy_once_or_zero(slot, in_bytes + own, thread % 2 == 0);
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
      ptx::store_global(out_bytes + own, ptx::load_shared(slot));
    }
)");

TEST(AsyncCopy, ACopyForOneUseIsLikeAnyOther) {
  const Words in = distinct_words(4 * kStageWords);
  kCopyOnce.expect(
      in, tabulate(4 * kStageWords, [&](int i) { return i / kChunkWords % 2 == 0 ? in[i] : 0; }));
}

const Probe<> kGroups("copy_groups", kThreeStages, R"(
    const int first = 16 * thread, second = first + 16 * kThreads, third = second + 16 * kThreads;
    const u32 shared = ptx::shared_memory();
    ptx::copy_async(shared + first, in_bytes + first);
    ptx::copy_async(shared + second, in_bytes + second);
    ptx::commit_copies();
    ptx::copy_async(shared + third, in_bytes + third);
    ptx::commit_copies();

    ptx::wait_for_copies<1>();
    ptx::store_global(out_bytes + first, ptx::load_shared(shared + first));
    ptx::store_global(out_bytes + second, ptx::load_shared(shared + second));
    ptx::wait_for_copies<0>();
    ptx::store_global(out_bytes + third, ptx::load_shared(shared + third));
)");

TEST(AsyncCopy, WaitCompletesWholeGroupsOldestFirst) {
  const Words in = distinct_words(3 * kStageWords);
  kGroups.expect(in, in);
}

// A pipeline's last steps commit with nothing left to copy.
const Probe<> kEmptyGroup("empty_copy_group", kOneStage, R"(
    const u32 slot = ptx::shared_memory() + 16 * thread;
    ptx::copy_async(slot, in_bytes + 16 * thread);
    ptx::commit_copies();
    ptx::commit_copies();
    ptx::wait_for_copies<1>();
    ptx::store_global(out_bytes + 16 * thread, ptx::load_shared(slot));
)");

TEST(AsyncCopy, AnEmptyGroupCountsAsTheNewest) {
  const Words in = distinct_words(kStageWords);
  kEmptyGroup.expect(in, in);
}

}  // namespace
}  // namespace tileattn::conformance
