#include "probe.hpp"

namespace tileattn::conformance {
namespace {

// 72 columns, 11 rows, 2 heads and 3 samples, with the heads inside the rows.
constexpr int kRowWords = 36;
constexpr int kRows = 11;
constexpr int kBoxRows = 16;

Launch with_box(u32 columns) {
  return {.shared_bytes = 4096,
          .needs_hopper = true,
          .tensor = runtime::BoxedTensor{
              nullptr, {72, kRows, 1, 2, 3}, {288, 288, 144, kRows * 288}, columns, kBoxRows}};
}

// The box begins at column 48 and row 2, so it hangs over two edges.
constexpr std::string_view kBody = R"(
    const u32 box = ptx::shared_memory(), barrier = box + 2048;
    if (thread == 0) ptx::init_mbarrier(barrier, 1);
    ptx::sync_block();
    if (thread == 0) {
      ptx::arrive_expecting(barrier, 4 * out_count);
      ptx::load_box(box, arguments.map, {48, 2, 0, 1, 2}, barrier);
    }
    ptx::wait_for_phase(barrier, 0);
    for (int byte = 16 * thread; byte < 4 * out_count; byte += 16 * kThreads) {
      ptx::store_global(out_bytes + byte, ptx::load_shared(box + byte));
    }
)";
const Probe<> kWideBox("wide_box", with_box(64), kBody);
const Probe<> kNarrowBox("narrow_box", with_box(32), kBody);

/// The n-th 16-byte chunk of a row lies at place n XOR twist(row).
void expect_box(const Probe<>& probe, int box_words, int (*twist)(int row)) {
  if (!probe.fits_the_card()) GTEST_SKIP() << "needs a Hopper card";
  const Words in = distinct_words(3 * kRows * 2 * kRowWords);
  probe.expect(in, tabulate(kBoxRows * box_words, [&](int i) {
                 const int row = 2 + i / box_words;
                 const int word = 24 + ((i % box_words) ^ (kChunkWords * twist(i / box_words)));
                 return row < kRows && word < kRowWords
                            ? in[((2 * kRows + row) * 2 + 1) * kRowWords + word]
                            : 0;
               }));
}

TEST(Tma, SwizzlesRowsOf128BytesAndFillsWithZeros) {
  expect_box(kWideBox, 32, [](int row) { return row % 8; });
}

TEST(Tma, SwizzlesRowsOf64BytesAndFillsWithZeros) {
  expect_box(kNarrowBox, 16, [](int row) { return row / 2 % 4; });
}

}  // namespace
}  // namespace tileattn::conformance
