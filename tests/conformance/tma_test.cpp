#include <array>
#include <cstdint>

#include "device/shared/tensor.hpp"
#include "probe.hpp"
#include "util/text.hpp"

namespace tileattn::conformance {
namespace {

// 72 columns, 11 rows, 2 heads and 3 sequences, with the heads inside the rows.
constexpr int kRowWords = 36;
constexpr int kRows = 11;
constexpr int kBoxRows = 16;
constexpr int kDataWords = 3 * kRows * 2 * kRowWords;
constexpr int kHeadBytes = 4 * kRowWords;
constexpr int kRowBytes = 2 * kHeadBytes;
constexpr int kSampleBytes = kRows * kRowBytes;

using Strides = std::array<std::uint64_t, 4>;

Launch with_box(u32 columns, Strides strides = {kRowBytes, kRowBytes, kHeadBytes, kSampleBytes}) {
  return {
      .shared_bytes = 4096,
      .needs_hopper = true,
      .tensor = runtime::BoxedTensor{nullptr, {72, kRows, 1, 2, 3}, strides, columns, kBoxRows}};
}

// The corner's five numbers follow the tensor in the input.
constexpr std::string_view kBody = R"(
    const u32 box = ptx::shared_memory(), barrier = box + 2048;
    if (thread == 0) ptx::init_mbarrier(barrier, 1);
    ptx::sync_block();
    if (thread == 0) {
      const int* numbers = reinterpret_cast<const int*>(in) + kCornerAt;
      const Corner corner{numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]};
      ptx::prefetch_map(arguments.map);
      if (corner.batch == 2) ptx::prefetch_box(arguments.map, corner);
      ptx::arrive_expecting(barrier, 4 * out_count);
      if (corner.head == 0) {
        ptx::load_box_once(box, arguments.map, corner, barrier);
      } else {
        ptx::load_box(box, arguments.map, corner, barrier);
      }
    }
    ptx::wait_for_phase(barrier, 0);
    for (int byte = 16 * thread; byte < 4 * out_count; byte += 16 * kThreads) {
      ptx::store_global(out_bytes + byte, ptx::load_shared(box + byte));
    }
)";

const Words kData = distinct_words(kDataWords);

/// `word_at(row, word)` is what the box holds before it is swizzled. The n-th 16-byte chunk of a
/// row lies at place n XOR row % 8 in rows of 128 bytes, and n XOR row / 2 % 4 in rows of 64.
template <class Function>
Words swizzled_box(int box_words, Function word_at) {
  return tabulate(kBoxRows * box_words, [&](int i) {
    const int row = i / box_words;
    const int twist = box_words == 32 ? row % 8 : row / 2 % 4;
    return word_at(row, (i % box_words) ^ (kChunkWords * twist));
  });
}

class BoxProbe : public Probe<> {
 public:
  BoxProbe(std::string_view name, const Launch& launch)
      : Probe(name, launch, concat("constexpr int kCornerAt = ", kDataWords, ";", kBody)),
        box_words_(static_cast<int>(launch.tensor.value().box_columns / 2)) {}

  template <class Function>
  void expect_box(device::Corner corner, Function word_at) const {
    if (!fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
    Words in = kData;
    for (const int number : {corner.column, corner.row, corner.origin, corner.head, corner.batch}) {
      in.push_back(number);
    }
    expect(in, swizzled_box(box_words_, word_at));
  }

 private:
  int box_words_;
};

/// Zero outside the tensor.
u32 word_of(int batch, int row, int head, int word) {
  const bool is_inside = row >= 0 && row < kRows && word >= 0 && word < kRowWords;
  return is_inside ? kData[((batch * kRows + row) * 2 + head) * kRowWords + word] : 0;
}

const BoxProbe kWideBox("wide_box", with_box(64));
const BoxProbe kNarrowBox("narrow_box", with_box(32));

TEST(Tma, SwizzlesRowsOf128And64BytesAndFillsWithZeros) {
  for (const BoxProbe* probe : {&kWideBox, &kNarrowBox}) {
    probe->expect_box({48, 2, 0, 1, 2},
                      [](int row, int word) { return word_of(2, 2 + row, 1, 24 + word); });
  }
}

TEST(Tma, ACornerMayBeNegative) {
  kWideBox.expect_box({-8, -3, 0, 0, 1},
                      [](int row, int word) { return word_of(1, row - 3, 0, word - 4); });
}

TEST(Tma, ABoxWhollyOutsideIsZerosAndStillCountsItsBytes) {
  for (const device::Corner corner : {device::Corner{0, kRows, 0, 0, 0},
                                      {0, -kBoxRows, 0, 0, 0},
                                      {0, 0, 1, 0, 0},
                                      {0, 0, 0, -1, 0},
                                      {0, 0, 0, 0, 3}}) {
    kWideBox.expect_box(corner, [](int /*row*/, int /*word*/) { return 0; });
  }
}

// Stores a box of the tensor's own first words into it, and then copies the tensor out.
constexpr std::string_view kStoringBody = R"(
    const u32 box = ptx::shared_memory();
    for (int byte = 16 * thread; byte < 2048; byte += 16 * kThreads)
      ptx::store_shared(box + byte, ptx::load_global(in_bytes + byte));
    ptx::fence_shared_for_async();
    ptx::sync_block();
    if (thread == 0) {
      ptx::store_box(arguments.map, {48, 2, 0, 1, 1}, box);
      ptx::commit_box_stores();
      ptx::wait_for_bulk_writes();
      ptx::fence_global_for_async();
    }
    ptx::sync_block();
    for (int byte = 16 * thread; byte < 4 * out_count; byte += 16 * kThreads)
      ptx::store_global(out_bytes + byte, ptx::load_global(in_bytes + byte));
)";
const Probe<> kStoresWideBox("stores_wide_box", with_box(64), kStoringBody);
const Probe<> kStoresNarrowBox("stores_narrow_box", with_box(32), kStoringBody);

TEST(Tma, AStoreUndoesTheSwizzleAndDropsWhatLiesOutside) {
  if (!kStoresWideBox.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  for (const int box_words : {32, 16}) {
    // Swizzling twice changes nothing.
    const Words box =
        swizzled_box(box_words, [&](int row, int word) { return kData[row * box_words + word]; });
    Words expected = kData;
    for (int row = 2; row < kRows; ++row) {
      for (int word = 24; word < kRowWords; ++word)
        expected[((kRows + row) * 2 + 1) * kRowWords + word] =
            box[(row - 2) * box_words + word - 24];
    }
    (box_words == 32 ? kStoresWideBox : kStoresNarrowBox).expect(kData, expected);
  }
}

const BoxProbe kRepeatedRows("repeated_rows", with_box(64, {0, 0, kHeadBytes, kSampleBytes}));
const BoxProbe kRepeatedHeads("repeated_heads", with_box(64, {kRowBytes, 0, 0, kSampleBytes}));

TEST(Tma, AStrideOfZeroRepeatsARowUpToTheAxisEnd) {
  kRepeatedRows.expect_box({0, 2, 0, 1, 2}, [](int row, int word) {
    return 2 + row < kRows ? word_of(2, 0, 1, word) : 0;
  });
}

TEST(Tma, AStrideOfZeroRepeatsAHead) {
  kRepeatedHeads.expect_box({0, 2, 0, 1, 2},
                            [](int row, int word) { return word_of(2, 2 + row, 0, word); });
}

Launch with_box_of_heads() {
  Launch launch = with_box(64);
  launch.tensor.value().box_rows = kBoxRows / 4;
  launch.tensor.value().box_heads = 4;
  return launch;
}

const BoxProbe kBoxOfHeads("box_of_heads", with_box_of_heads());

TEST(Tma, ABoxOfSeveralHeadsHasThemOneAfterAnother) {
  kBoxOfHeads.expect_box({0, -1, 0, 0, 1}, [](int row, int word) {
    return row / 4 < 2 ? word_of(1, row % 4 - 1, row / 4, word) : 0;
  });
}

// The three sequences as one packed run of rows, along which the origin axis slides the row axis.
Launch with_sliding_box() {
  Launch launch = with_box(64);
  launch.tensor.value().sizes = {72, 3 * kRows, 3 * kRows, 2, 1};
  return launch;
}

const BoxProbe kSlidingBox("sliding_box", with_sliding_box());

TEST(Tma, TwoAxesWithOneStrideGiveZerosBeforeAnyRow) {
  struct Clip {
    int first;
    int valid;
  };
  for (const Clip clip :
       {Clip{0, 0}, {0, 1}, {0, kBoxRows}, {9, 5}, {3 * kRows - 3, 3}, {3 * kRows, 0}}) {
    const int spare = kBoxRows - clip.valid;
    kSlidingBox.expect_box({0, -spare, clip.first, 1, 0}, [&](int row, int word) {
      const int packed = clip.first + row - spare;
      return row >= spare ? word_of(packed / kRows, packed % kRows, 1, word) : 0;
    });
  }
}

Launch with_half_boxes_in_pairs() {
  Launch launch = with_box(64);
  launch.blocks = 6;
  launch.options.cluster = 2;
  launch.tensor.value().box_rows = kBoxRows / 2;
  return launch;
}

// Each block loads half of its pair's box. The second announces its bytes only after the first has
// started its half, so there the bytes may come before they are expected.
const Probe<> kMulticast("multicast", with_half_boxes_in_pairs(), R"(
    const u32 box = ptx::shared_memory(), barrier = box + 2048;
    const int rank = ptx::block_index() % 2, batch = ptx::block_index() / 2;
    if (thread == 0) ptx::init_mbarrier(barrier, 1);
    for (int turn = 0; turn < 2; ++turn) {
      ptx::sync_warp();
      ptx::sync_cluster();
      if (thread == 0 && rank == turn) {
        ptx::arrive_expecting(barrier, 2048);
        ptx::multicast_box(box + 1024 * rank, arguments.map, {0, 8 * rank, 0, 1, batch}, barrier);
      }
    }
    ptx::wait_for_phase(barrier, 0);
    for (int byte = 16 * thread; byte < 2048; byte += 16 * kThreads) {
      ptx::store_global(out_bytes + 2048 * ptx::block_index() + byte, ptx::load_shared(box + byte));
    }
    ptx::sync_warp();
    ptx::sync_cluster();
)");

TEST(Tma, AMulticastLandsInBothBlocksAndMayComeBeforeItIsExpected) {
  if (!kMulticast.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  Words expected;
  for (int block = 0; block < 6; ++block) {
    const Words box =
        swizzled_box(32, [&](int row, int word) { return word_of(block / 2, row, 1, word); });
    expected.insert(expected.end(), box.begin(), box.end());
  }
  kMulticast.expect(kData, expected);
}

}  // namespace
}  // namespace tileattn::conformance
