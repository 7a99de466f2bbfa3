// One 64x64 matrix M of small integers arrives through TMA, and serves as both operands.
#include "probe.hpp"
#include "util/text.hpp"

namespace tileattn::conformance {
namespace {

constexpr int kSize = 64;
constexpr int kWarpgroup = 4 * kLanes;
constexpr int kValuesPerThread = kSize * kSize / kWarpgroup;

int m(int row, int column) { return (row * 7 + column * 3 + row * column * column) % 67 % 9 - 4; }

Launch in_panels_of(u32 columns) {
  return {.threads = kWarpgroup,
          .shared_bytes = 8192 + 8,
          .needs_hopper = true,
          .tensor = runtime::BoxedTensor{
              nullptr, {kSize, kSize, 1, 1, 1}, {128, 128, 128, 128}, columns, kSize}};
}

/// `step` multiplies the slice from column `k` on. C starts at 100, which shows if it is kept.
std::string body(int panel_columns, std::string_view step) {
  return concat("constexpr int kPanel = ", panel_columns, R"(;
    const u32 tile = ptx::shared_memory(), barrier = tile + 8192;
    if (thread == 0) {
      ptx::init_mbarrier(barrier, 1);
      ptx::arrive_expecting(barrier, 8192);
      for (int x = 0; x < 64; x += kPanel) ptx::load_box(tile + 128 * x, arguments.map, {x}, barrier);
    }
    ptx::sync_block();
    ptx::wait_for_phase(barrier, 0);

    // The address, the steps to the next panel and to the next 8 rows, and the swizzle.
    const auto from = [&](u64 row, u64 column) {
      const u64 address = tile + column / kPanel * 128 * kPanel + (row * kPanel + column % kPanel) * 2;
      return (address & 0x3ffff) / 16 | u64{8 * kPanel} << 16 | u64{kPanel} << 32 | u64{kPanel == 64 ? 1 : 2} << 62;
    };
    u32 a[4][4];
    float c[8][4];
    _Pragma("unroll") for (int i = 0; i < 16; ++i) {
      const int row = thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8;
      a[i / 4][i % 4] = in[row * 32 + i / 2 * 4 + thread % 4];
      ptx::pin(a[i / 4][i % 4]);
    }
    _Pragma("unroll") for (int i = 0; i < 32; ++i) ptx::pin(c[i / 4][i % 4] = 100);
    ptx::fence_wgmma();
    _Pragma("unroll") for (int k = 0; k < 64; k += 16) )",
                step, R"(
    ptx::commit_wgmma();
    ptx::wait_for_wgmma<0>();
    _Pragma("unroll") for (int i = 0; i < 32; ++i) {
      ptx::pin(c[i / 4][i % 4]);
      out[32 * thread + i] = static_cast<int>(c[i / 4][i % 4]);
    })");
}

constexpr std::string_view kBothShared =
    "ptx::wgmma<Element::bf16>(c, from(0, k), from(0, k), k > 0);";
constexpr std::string_view kLeftInRegisters =
    "ptx::wgmma<Element::fp16, true>(c, a[k / 16], from(0, k), k > 0);";
constexpr std::string_view kPlainRight =
    "ptx::wgmma<Element::bf16, false>(c, a[k / 16], from(k, 0), 1);";
constexpr std::string_view kBothPlain =
    "ptx::wgmma<Element::bf16, false, true>(c, from(0, k), from(k, 0), 1);";
// The right operand's slices come in the opposite order, or the product would be symmetric.
constexpr std::string_view kAcross =
    "ptx::wgmma<Element::bf16, true, true>(c, from(k, 0), from(48 - k, 0), k > 0);";

const Probe<> kSharedWide("shared_wide", in_panels_of(64), body(64, kBothShared));
const Probe<> kSharedNarrow("shared_narrow", in_panels_of(32), body(32, kBothShared));
const Probe<> kRegisters("registers", in_panels_of(64), body(64, kLeftInRegisters));
const Probe<> kPlainWide("plain_wide", in_panels_of(64), body(64, kPlainRight));
const Probe<> kPlainNarrow("plain_narrow", in_panels_of(32), body(32, kPlainRight));
const Probe<> kSharedPlain("shared_plain", in_panels_of(64), body(64, kBothPlain));
const Probe<> kAcrossWide("across_wide", in_panels_of(64), body(64, kAcross));
const Probe<> kAcrossNarrow("across_narrow", in_panels_of(32), body(32, kAcross));

struct Product {
  int start;
  int (*term)(int row, int column, int k);
};

constexpr Product kMTimesItsTranspose{
    0, [](int row, int column, int k) { return m(row, k) * m(column, k); }};
constexpr Product kHundredPlusMSquared{
    100, [](int row, int column, int k) { return m(row, k) * m(k, column); }};
constexpr Product kTransposeTimesReversedSlices{
    0, [](int row, int column, int k) { return m(k, row) * m(k ^ 48, column); }};

void expect_product(const Probe<>& probe, u32 (*encode)(int), Product product) {
  if (!probe.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words in = tabulate(kSize * kSize / 2, [&](int i) {
    return encode(m(i / 32, i % 32 * 2)) | encode(m(i / 32, i % 32 * 2 + 1)) << 16;
  });
  probe.expect(in, tabulate(kSize * kSize, [&](int index) {
                 const int thread = index / kValuesPerThread;
                 const int i = index % kValuesPerThread;
                 const int row = thread / kLanes * 16 + thread % kLanes / 4 + i / 2 % 2 * 8;
                 const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
                 int sum = product.start;
                 for (int k = 0; k < kSize; ++k) sum += product.term(row, column, k);
                 return sum;
               }));
}

TEST(Wgmma, ReadsBothOperandsFromSharedMemory) {
  expect_product(kSharedWide, bf16_of, kMTimesItsTranspose);
  expect_product(kSharedNarrow, bf16_of, kMTimesItsTranspose);
}

TEST(Wgmma, TakesTheLeftOperandFromRegisters) {
  expect_product(kRegisters, fp16_of, kMTimesItsTranspose);
}

TEST(Wgmma, AddsAProductWithAnUntransposedRightOperand) {
  expect_product(kPlainWide, bf16_of, kHundredPlusMSquared);
  expect_product(kPlainNarrow, bf16_of, kHundredPlusMSquared);
  expect_product(kSharedPlain, bf16_of, kHundredPlusMSquared);
}

TEST(Wgmma, ReadsBothOperandsAcrossTheirRows) {
  expect_product(kAcrossWide, bf16_of, kTransposeTimesReversedSlices);
  expect_product(kAcrossNarrow, bf16_of, kTransposeTimesReversedSlices);
}

const Probe<float> kHoldsAWait("holds_a_wait", {.shared_bytes = 16, .needs_hopper = true}, R"(
    const float sum = ptx::exp2(in[thread]);
    ptx::wait_no_sooner_than(sum);
    out[thread] = ptx::after_wait_for(-1, in[thread], sum);
)");

// The exact exp2 of -149 is the subnormal number that would give them an effect.
TEST(Wgmma, WhatHoldsAWaitInPlaceChangesNoValue) {
  if (!kHoldsAWait.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const auto in = tabulate<float>(kLanes, [](int i) { return static_cast<float>(10 * i - 159); });
  kHoldsAWait.expect(in, in);
}

}  // namespace
}  // namespace tileattn::conformance
