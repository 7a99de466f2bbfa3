#include <algorithm>

#include "probe.hpp"

namespace tileattn::conformance {
namespace {

// Loads and stores are each checked against plain indexing, so that their faults cannot cancel.
const Probe<> kLoadGlobal("load_global", {}, R"(
    const Chunk chunk = ptx::load_global(in_bytes + 16 * thread);
    for (int i = 0; i < 4; ++i) out[4 * thread + i] = chunk.pairs[i];
)");

TEST(Memory, LoadGlobalReadsFourWordsInAddressOrder) {
  const Words in = distinct_words(kWarpWords);
  kLoadGlobal.expect(in, in);
}

const Probe<> kLoadOnce("load_once", {}, R"(
    const Chunk chunk = ptx::load_global_once(in_bytes + 16 * thread);
    const u64 last = ptx::load_bits_once(in_bytes + 16 * thread + 8);
    for (int i = 0; i < 2; ++i) out[4 * thread + i] = chunk.pairs[i];
    for (int i = 0; i < 2; ++i) out[4 * thread + 2 + i] = last >> 32 * i;
)");

TEST(Memory, AnEvictionHintChangesNoValue) {
  const Words in = distinct_words(kWarpWords);
  kLoadOnce.expect(in, in);
}

const Probe<> kStoreGlobalIf("store_global_if", {}, R"(
    ptx::store_global_if(thread % 3 == 0, out_bytes + 8 * thread, in[2 * thread], in[2 * thread + 1]);
)");

TEST(Memory, StoreGlobalIfWritesOnlyWhereItsConditionHolds) {
  const Words in = distinct_words(64);
  kStoreGlobalIf.expect(in,
                        tabulate(64, [&](int i) { return i / 2 % 3 == 0 ? in[i] : kUnwritten; }));
}

const Probe<> kStoreGlobalChunk("store_global_chunk", {}, R"(
    const u32* words = in + 4 * thread;
    const Chunk chunk = {{words[0], words[1], words[2], words[3]}};
    if (thread % 2 == 0) ptx::store_global(out_bytes + 16 * thread, chunk);
)");

TEST(Memory, StoreGlobalWritesOneChunkAndNoMore) {
  const Words in = distinct_words(kWarpWords);
  kStoreGlobalChunk.expect(in, tabulate(kWarpWords, [&](int i) {
                             return i / kChunkWords % 2 == 0 ? in[i] : kUnwritten;
                           }));
}

const Probe<float, u32> kStoreGlobalFloat("store_global_float", {.threads = 2}, R"(
    ptx::store_global(out_bytes + 4 + 8 * thread, in[thread]);
)");

TEST(Memory, StoreGlobalWritesOneFloatAndNoMore) {
  kStoreGlobalFloat.expect({1.5F, -0.0F},
                           {kUnwritten, 0x3fc00000, kUnwritten, 0x80000000, kUnwritten});
}

const Probe<float, u32> kStoreGlobalPair("store_global_pair", {.threads = 1}, R"(
    ptx::store_global(out_bytes + 8, in[0], in[1]);
)");

TEST(Memory, StoreGlobalWritesTwoFloatsAndNoMore) {
  kStoreGlobalPair.expect({1.5F, -0.0F},
                          {kUnwritten, kUnwritten, 0x3fc00000, 0x80000000, kUnwritten});
}

const Probe<> kPeek("peek_bits", {.threads = 1}, R"(
    const u64 pair = ptx::peek_bits<8>(in_bytes);
    out[0] = static_cast<u32>(pair);
    out[1] = static_cast<u32>(pair >> 32);
    out[2] = ptx::peek_bits<4>(in_bytes + 8);
)");

TEST(Memory, APeekReadsWhatNobodyIsWriting) {
  const Words in = distinct_words(3);
  kPeek.expect(in, in);
}

const Probe<> kSharedWords("shared_words", {.shared_bytes = kLanes * 16}, R"(
    for (int i = thread; i < out_count; i += kThreads) {
      ptx::store_shared(ptx::shared_memory() + 4 * i, in[i]);
    }
    ptx::sync_block();
    const Chunk chunk = ptx::load_shared(ptx::shared_memory() + 16 * thread);
    for (int i = 0; i < 4; ++i) out[4 * thread + i] = chunk.pairs[i];
)");

TEST(Memory, LoadSharedReadsStoredWordsInAddressOrder) {
  const Words in = distinct_words(kWarpWords);
  kSharedWords.expect(in, in);
}

// At the far end of more than the 48 KiB that a kernel gets unasked, and beyond 16 address bits.
const Probe<> kSharedChunks("shared_chunks", {.shared_bytes = 96 << 10}, R"(
    const u32 end = ptx::shared_memory() + (96 << 10);
    const u32* words = in + 4 * thread;
    ptx::store_shared(end - 16 * (thread + 1), Chunk{{words[0], words[1], words[2], words[3]}});
    ptx::sync_block();
    const Chunk chunk = ptx::load_shared(end - 16 * (kThreads - thread));
    for (int i = 0; i < 4; ++i) out[4 * thread + i] = chunk.pairs[i];
)");

TEST(Memory, StoreSharedWritesChunksUpToTheLastByte) {
  const Words in = distinct_words(kWarpWords);
  kSharedChunks.expect(in, tabulate(kWarpWords, [&](int i) {
                         const int writer = kLanes - 1 - i / kChunkWords;
                         return in[writer * kChunkWords + i % kChunkWords];
                       }));
}

const Probe<> kLoadSharedParts("load_shared_parts", {.shared_bytes = kLanes * 16}, R"(
    const u32 chunk = ptx::shared_memory() + 16 * thread;
    ptx::store_shared(chunk, ptx::load_global(in_bytes + 16 * thread));
    ptx::load_shared(chunk, out[4 * thread]);
    ptx::load_shared(chunk + 4, out[4 * thread + 1]);
    float first, second;
    ptx::load_shared(chunk + 8, first, second);
    ptx::store_global(out_bytes + 16 * thread + 8, first);
    ptx::store_global(out_bytes + 16 * thread + 12, second);
)");

TEST(Memory, LoadSharedReadsAWordOrTwoFloatsInAddressOrder) {
  const Words in = tabulate(kWarpWords, [](int i) { return std::bit_cast<u32>(i + 0.5F); });
  kLoadSharedParts.expect(in, in);
}

const Probe<float> kStoreSharedPair("store_shared_pair", {.shared_bytes = kLanes * 16}, R"(
    const u32 chunk = ptx::shared_memory() + 16 * thread;
    ptx::store_shared(chunk, Chunk{});
    ptx::store_shared(chunk + 8, in[4 * thread + 2], in[4 * thread + 3]);
    ptx::store_global(out_bytes + 16 * thread, ptx::load_shared(chunk));
)");

TEST(Memory, StoreSharedWritesTwoFloatsAndNoMore) {
  const auto in = tabulate<float>(kWarpWords, [](int i) { return i + 0.5F; });
  kStoreSharedPair.expect(
      in, tabulate<float>(kWarpWords, [&](int i) { return i % 4 < 2 ? 0 : in[i]; }));
}

// What a discarded line holds is undefined, so it is written again.
const Probe<> kDiscard("discard_global", {.threads = 1}, R"(
    for (int i = 0; i < out_count; ++i) out[i] = in[i];
    ptx::discard_global(out_bytes + 128);
    for (int i = 32; i < 64; ++i) out[i] = ~in[i];
)");

TEST(Memory, DiscardSparesOtherLinesAndLaterStores) {
  const Words in = distinct_words(kWarpWords);
  kDiscard.expect(in, tabulate(kWarpWords, [&](int i) { return i / 32 == 1 ? ~in[i] : in[i]; }));
}

const Probe<> kOpaque("opaque", {}, R"(
    ptx::store_global(ptx::opaque(out_bytes) + 16 * thread,
                      ptx::load_global(ptx::opaque(in_bytes + 16 * thread)));
)");

TEST(Memory, OpaqueKeepsTheAddress) {
  const Words in = distinct_words(kWarpWords);
  kOpaque.expect(in, in);
}

const Probe<> kLoadBits("load_bits", {.threads = 1}, R"(
    out[0] = ptx::load_bits<1>(in_bytes + 3);
    out[1] = ptx::load_bits<2>(in_bytes + 2);
    out[2] = ptx::load_bits<4>(in_bytes + 4);
    const u64 wide = ptx::load_bits<8>(in_bytes + 8);
    out[3] = static_cast<u32>(wide);
    out[4] = static_cast<u32>(wide >> 32);
)");

TEST(Memory, LoadBitsIsLittleEndianAndExtendsWithZeros) {
  kLoadBits.expect({0x83828180, 0x87868584, 0x8b8a8988, 0x8f8e8d8c},
                   {0x83, 0x8382, 0x87868584, 0x8b8a8988, 0x8f8e8d8c});
}

const Probe<> kStoreHalf("store_half", {.threads = 2}, R"(
    ptx::store_global(out_bytes + 2 + 6 * thread, static_cast<u16>(in[thread]));
)");

TEST(Memory, StoreGlobalWritesSixteenBitsAndNoMore) {
  kStoreHalf.expect({0x1234, 0x5678}, {0x1234cdcd, kUnwritten, 0xcdcd5678});
}

const Probe<> kPrefetch("prefetch_global", {}, R"(
    ptx::prefetch_global(in_bytes + 4 * thread + 1);
    ptx::prefetch_global(in_bytes + (1LL << 40));
    out[thread] = in[thread];
)");

TEST(Memory, PrefetchTakesAnyAddressAndChangesNothing) {
  const Words in = distinct_words(kLanes);
  kPrefetch.expect(in, in);
}

const Probe<> kIncrement("increment", {.blocks = 5, .threads = 64}, R"(
    const u32 ticket = ptx::increment(out + out_count - 1);
    out[ptx::block_index() * kThreads + thread] = ticket;
)");

TEST(Memory, IncrementHandsOutEachNumberOnce) {
  constexpr int kTickets = 5 * 64;
  Words out = kIncrement.run({}, kTickets + 1);
  std::sort(out.begin(), out.end() - 1);
  EXPECT_EQ(out, tabulate(kTickets + 1, [](u32 i) { return kUnwritten + i; }));
}

const Probe<> kAtomics("atomics", {.threads = 32}, R"(
    if (thread == 0) out[0] = out[1] = out[2] = out[3] = 0;
    ptx::sync_block();
    ptx::add_atomically(out_bytes, 0.5);
    ptx::raise_atomically(out_bytes + 8, thread << 27);
    if (thread < 4) ptx::store_global(out_bytes + 12 + thread, thread % 2 == 1);
)");

TEST(Memory, AllThreadsAddToADoubleAndRaiseAnUnsignedWord) {
  constexpr u32 kHighWordOf16 = 0x40300000;
  kAtomics.expect({}, {0, kHighWordOf16, 31U << 27, 0x01000100});
}

const Probe<> kLoadUnchanging("load_unchanging", {}, R"(
    const char* const own = in_bytes + 16 * thread;
    const u64 pair = ptx::load_unchanging<8>(own, thread);
    for (int i = 0; i < 2; ++i) out[4 * thread + i] = pair >> 32 * i;
    out[4 * thread + 2] = ptx::load_unchanging<4>(own + 8, thread);
    out[4 * thread + 3] = ptx::load_unchanging<2>(own + 12, thread) |
                          ptx::load_unchanging<1>(own + 14, thread) << 16 |
                          ptx::load_unchanging<1>(own + 15, thread) << 24;
)");

TEST(Memory, LoadUnchangingReadsEachWidth) {
  const Words in = distinct_words(kWarpWords);
  kLoadUnchanging.expect(in, in);
}

const Probe<> kWrapping("wrapping", {.threads = 32}, R"(
    if (thread == 0) {
      for (int i = 1; i < out_count; ++i) out[i] = ptx::increment(out, 2);
    }
)");

TEST(Memory, IncrementStartsOverAfterItsLastNumber) {
  kWrapping.expect({}, {1, kUnwritten, 0, 1, 2, 0});
}

}  // namespace
}  // namespace tileattn::conformance
