#include <cmath>
#include <limits>

#include "probe.hpp"
#include "util/text.hpp"

namespace tileattn::conformance {
namespace {

constexpr int kFiniteE4m3 = 0x7f;  ///< without a sign; the next pattern is NaN

float e4m3_value(int bits) {
  const int exponent = bits >> 3 & 15;
  const auto size = static_cast<float>(exponent == 0 ? std::ldexp(bits & 7, -9)
                                                     : std::ldexp(8 + (bits & 7), exponent - 10));
  return bits < 0x80 ? size : -size;
}

const Probe<u32, float> kUnpacksE4m3("unpack_e4m3", {.threads = 64, .needs_hopper = true}, R"(
    for (int n = 0; n < 4; ++n)
      out[4 * thread + n] = ptx::unpack<Element::fp16>(ptx::unpack_e4m3(in[thread], n / 2), n % 2);
)");

TEST(Fp8, EveryByteWidensExactly) {
  if (!kUnpacksE4m3.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const auto out =
      kUnpacksE4m3.run(tabulate(64, [](u32 i) { return 0x03020100 + i * 0x04040404; }), 256);
  for (int bits = 0; bits < 256; ++bits) {
    if (bits % 0x80 == kFiniteE4m3) {
      EXPECT_TRUE(std::isnan(out[bits]));
    } else {
      EXPECT_EQ(std::bit_cast<u32>(out[bits]), std::bit_cast<u32>(e4m3_value(bits))) << bits;
    }
  }
}

const Probe<float, u32> kPacksE4m3("pack_e4m3", {.needs_hopper = true}, R"(
    for (int i = thread; i < out_count; i += kThreads) out[i] = ptx::pack_e4m3(in[i], -in[i], 1, 2);
)");

TEST(Fp8, PackingRoundsToNearestEvenAndSaturates) {
  if (!kPacksE4m3.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  std::vector<float> in;
  Words expected;
  const auto add = [&](float number, u32 bits) {
    in.push_back(number);
    expected.push_back(bits | (bits | 0x80) << 8 | e4m3_of(1) << 16 | e4m3_of(2) << 24);
  };
  for (int bits = 0; bits + 1 < kFiniteE4m3; ++bits) {
    const float tie = (e4m3_value(bits) + e4m3_value(bits + 1)) / 2;
    add(std::nextafter(tie, 0.0F), bits);
    add(tie, bits + bits % 2);
    add(std::nextafter(tie, 1e3F), bits + 1);
  }
  for (const float huge : {480.0F, std::numeric_limits<float>::infinity()}) add(huge, 0x7e);
  kPacksE4m3.expect(in, expected);
  EXPECT_EQ(kPacksE4m3.run({std::numeric_limits<float>::quiet_NaN()}, 1)[0] & 0x7f7f, 0x7f7f);
}

constexpr int kFp8Size = 64;

/// The input is a 64x64 matrix of bytes, which is both operands, in panels of 32 columns. C begins
/// at `start`.
std::string fp8_product(std::string_view left, int start) {
  return concat(R"(
    const u32 tile = ptx::shared_memory();
    for (u32 word = thread; word < 1024; word += kThreads)
      ptx::store_shared(tile + word / 8 % 2 * 2048 + (word / 16 * 32 + word % 8 * 4 ^ word / 64 % 2 * 16), in[word]);
    ptx::fence_shared_for_async();
    ptx::sync_block();
    const auto from = [&](u64 k) { return ((tile + 64 * k) & 0x3ffff) / 16 | u64{16} << 32 | u64{3} << 62; };
    u32 a[2][4];
    float c[8][4];
    _Pragma("unroll") for (int i = 0; i < 8; ++i) {
      const int row = thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8;
      ptx::pin(a[i / 4][i % 4] = in[row * 16 + i / 2 * 4 + thread % 4]);
    }
    _Pragma("unroll") for (int i = 0; i < 32; ++i) ptx::pin(c[i / 4][i % 4] = )",
                start, R"();
    ptx::fence_wgmma();
    _Pragma("unroll") for (int k = 0; k < 64; k += 32) )",
                left, R"(, from(k), 1);
    ptx::commit_wgmma();
    ptx::wait_for_wgmma<0>();
    _Pragma("unroll") for (int i = 0; i < 32; ++i) {
      ptx::pin(c[i / 4][i % 4]);
      const int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
      out[64 * row + i / 4 * 8 + thread % 4 * 2 + i % 2] = static_cast<int>(c[i / 4][i % 4]);
    })");
}

constexpr Launch kOneWarpgroup{.threads = 4 * kLanes, .shared_bytes = 4096, .needs_hopper = true};
constexpr std::string_view kFp8FromShared = "ptx::wgmma<Element::e4m3>(c, from(k)";
const Probe<> kFp8Shared("fp8_shared", kOneWarpgroup, fp8_product(kFp8FromShared, 100));
const Probe<> kFp8Registers("fp8_registers", kOneWarpgroup,
                            fp8_product("ptx::wgmma<Element::e4m3, true>(c, a[k / 32]", 100));
const Probe<> kFp8Kept("fp8_kept", kOneWarpgroup, fp8_product(kFp8FromShared, 1 << 13));
const Probe<> kFp8Lost("fp8_lost", kOneWarpgroup, fp8_product(kFp8FromShared, 1 << 14));

template <class Entry>
Words e4m3_matrix(Entry entry) {
  return tabulate(kFp8Size * kFp8Size / 4, [&](int word) {
    u32 bytes = 0;
    for (int n = 0; n < 4; ++n) bytes |= e4m3_of(entry(word / 16, word % 16 * 4 + n)) << 8 * n;
    return bytes;
  });
}

TEST(Fp8, WgmmaTakesItsLeftOperandFromSharedMemoryOrRegisters) {
  if (!kFp8Shared.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const auto entry = [](int row, int k) { return (row * 7 + k * 3 + row * k * k) % 67 % 9 - 4; };
  const Words expected = tabulate(kFp8Size * kFp8Size, [&](int index) {
    int sum = 100;
    for (int k = 0; k < kFp8Size; ++k) sum += entry(index / 64, k) * entry(index % 64, k);
    return sum;
  });
  kFp8Shared.expect(e4m3_matrix(entry), expected);
  kFp8Registers.expect(e4m3_matrix(entry), expected);
}

// The PTX ISA says only that the sums have less than single precision. The length of the FP8
// forward's chains rests on this.
TEST(Fp8, WgmmaKeeps13BitsBelowItsLargestTerm) {
  if (!kFp8Kept.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words ones = e4m3_matrix([](int /*row*/, int /*k*/) { return 1; });
  kFp8Kept.expect(ones, Words(ones.size() * 4, (1 << 13) + kFp8Size));
  kFp8Lost.expect(ones, Words(ones.size() * 4, 1 << 14));
}

}  // namespace
}  // namespace tileattn::conformance
