#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "probe.hpp"
#include "util/text.hpp"

namespace tileattn::conformance {
namespace {

using Floats = std::vector<float>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kSubnormal = 0x1p-127F;

/// A body that evaluates `expression` for each output, with `x` pointing to its operands. They
/// come from memory so that the instruction computes the result, and not the compiler.
std::string for_each_case(int operands, std::string_view expression) {
  return concat("for (int i = thread; i < out_count; i += kThreads) {\n",
                "  const float* x = in + i * ", operands, ";\n  out[i] = ", expression, ";\n}");
}

struct Case {
  Floats operands;
  float result;
};

/// Tells the two zeros apart, but not one NaN from another.
void expect_exactly(const Probe<float>& probe, const std::vector<Case>& cases) {
  Floats in;
  for (const Case& each : cases) in.insert(in.end(), each.operands.begin(), each.operands.end());
  const Floats out = probe.run(in, cases.size());
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const auto& [operands, expected] = cases[i];
    const bool same_bits = std::bit_cast<u32>(out[i]) == std::bit_cast<u32>(expected);
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(out[i]) : same_bits)
        << probe.source().name << " of " << testing::PrintToString(operands) << " gave "
        << concat(std::hexfloat, out[i], ", not ", expected);
  }
}

/// How many floats lie between `actual` and the float nearest to `exact`, of the same sign.
std::int64_t ulps_from(double exact, float actual) {
  const std::int64_t nearest = std::bit_cast<u32>(static_cast<float>(exact));
  return std::abs(nearest - std::bit_cast<u32>(actual));
}

/// Exponents of normal floats: half across nearly their whole range, and half close to zero.
Floats sample_exponents() {
  return tabulate<float>(2000, [](int i) { return (i - 999.3) * (i % 2 == 0 ? 0.1249 : 0.0021); });
}

Floats sample_positive_floats() {
  Floats samples = sample_exponents();
  for (float& sample : samples) sample = std::exp2(sample);
  return samples;
}

const Probe<float, u32> kPositiveInfinity("infinity", {.threads = 1}, R"(
    ptx::store_global(out_bytes, ptx::infinity());
)");

TEST(Math, InfinityIsPositive) { kPositiveInfinity.expect({}, {0x7f800000}); }

// Its square, 1 + 2^-11 + 2^-24, lies halfway between two floats.
constexpr float kRootOfTie = 1 + 0x1p-12F;
constexpr float kBelowTie = 1 + 0x1p-11F;

const Probe<float> kFma("fma", {}, for_each_case(3, "ptx::fma(x[0], x[1], x[2])"));

TEST(Math, FmaRoundsOnce) {
  expect_exactly(kFma, {
                           {{2, 3, 5}, 11},
                           {{kRootOfTie, kRootOfTie, -kBelowTie}, 0x1p-24F},
                           {{kRootOfTie, kRootOfTie, 0}, kBelowTie},
                           // A sum in double precision would lose this addend.
                           {{kRootOfTie, kRootOfTie, 0x1p-80F}, kBelowTie + 0x1p-23F},
                           {{kLargest, 2, -kLargest}, kLargest},
                           {{kSubnormal, 0.5F, 0}, 0x1p-128F},
                           {{kInfinity, 0, 1}, kNan},
                       });
}

const Probe<float> kSaturatedFma("saturated_fma", {},
                                 for_each_case(3, "ptx::saturated_fma(x[0], x[1], x[2])"));

TEST(Math, SaturatedFmaRoundsOnceAndThenStaysBetweenZeroAndOne) {
  expect_exactly(kSaturatedFma, {
                                    {{2, 3, -5.25F}, 0.75F},
                                    {{kRootOfTie, kRootOfTie, -kBelowTie}, 0x1p-24F},
                                    {{2, 3, 5}, 1},
                                    {{2, -3, 5}, 0},
                                    {{kInfinity, 1, 0}, 1},
                                    {{-kInfinity, 1, 0}, 0},
                                    {{kInfinity, 0, 1}, 0},
                                    {{kNan, 1, 1}, 0},
                                });
}

const Probe<float> kMultiplyThenAdd("multiply", {},
                                    for_each_case(3, "ptx::multiply(x[0], x[1]) + x[2]"));

TEST(Math, MultiplyRoundsBeforeALaterSum) {
  expect_exactly(kMultiplyThenAdd, {
                                       {{2, 3, 5}, 11},
                                       {{kRootOfTie, kRootOfTie, -kBelowTie}, 0},
                                       {{kLargest, 2, -kLargest}, kInfinity},
                                       {{kSubnormal, 0.5F, 0}, 0x1p-128F},
                                   });
}

const Probe<float> kMax("max", {}, for_each_case(2, "ptx::max(x[0], x[1])"));

TEST(Math, MaxIgnoresOneNan) {
  expect_exactly(kMax, {
                           {{1, 2}, 2},
                           {{-1, -2}, -1},
                           {{-kInfinity, -kLargest}, -kLargest},
                           {{0, kSubnormal}, kSubnormal},
                           {{kNan, -3}, -3},
                           {{-3, kNan}, -3},
                           {{kNan, -kInfinity}, -kInfinity},
                           {{kNan, kNan}, kNan},
                       });
}

const Probe<float> kAbs("abs", {}, for_each_case(1, "ptx::abs(x[0])"));

TEST(Math, AbsClearsTheSign) {
  expect_exactly(kAbs, {
                           {{2.5F}, 2.5F},
                           {{-2.5F}, 2.5F},
                           {{-0.0F}, 0},
                           {{-kSubnormal}, kSubnormal},
                           {{-kInfinity}, kInfinity},
                           {{kNan}, kNan},
                       });
}

const Probe<float> kExp2("exp2", {}, for_each_case(1, "ptx::exp2(x[0])"));

TEST(Math, Exp2HandlesSpecialValuesAndFlushesSubnormals) {
  expect_exactly(kExp2, {
                            {{-kInfinity}, 0},
                            {{-0.0F}, 1},
                            {{0}, 1},
                            {{kInfinity}, kInfinity},
                            {{kNan}, kNan},
                            {{129}, kInfinity},
                            {{-kSubnormal}, 1},
                            {{-126.5F}, 0},
                            {{-140}, 0},
                            {{-kLargest}, 0},
                        });
}

TEST(Math, Exp2IsWithinTwoUlps) {
  const Floats in = sample_exponents();
  const Floats out = kExp2.run(in, in.size());
  for (std::size_t i = 0; i < in.size(); ++i) {
    ASSERT_LE(ulps_from(std::exp2(double{in[i]}), out[i]), 2) << "of " << in[i];
  }
}

const Probe<float> kLog2("log2", {}, for_each_case(1, "ptx::log2(x[0])"));

TEST(Math, Log2HandlesSpecialValuesAndFlushesSubnormals) {
  expect_exactly(kLog2, {
                            {{-kInfinity}, kNan},
                            {{-1}, kNan},
                            {{-0.0F}, -kInfinity},
                            {{0}, -kInfinity},
                            {{kInfinity}, kInfinity},
                            {{kNan}, kNan},
                            {{kSubnormal}, -kInfinity},
                            {{-kSubnormal}, -kInfinity},
                        });
}

TEST(Math, Log2IsGoodToTwentyTwoBits) {
  const Floats in = sample_positive_floats();
  const Floats out = kLog2.run(in, in.size());
  for (std::size_t i = 0; i < in.size(); ++i) {
    // The bound is absolute for operands between 0.5 and 2, and relative for the others.
    const double exact = std::log2(double{in[i]});
    ASSERT_NEAR(out[i], exact, 0x1p-22 * std::max(1.0, std::abs(exact))) << "of " << in[i];
  }
}

const Probe<float> kReciprocal("reciprocal", {}, for_each_case(1, "ptx::reciprocal(x[0])"));

TEST(Math, ReciprocalHandlesSpecialValuesAndFlushesSubnormals) {
  expect_exactly(kReciprocal, {
                                  {{-kInfinity}, -0.0F},
                                  {{-0.0F}, -kInfinity},
                                  {{0}, kInfinity},
                                  {{kInfinity}, 0},
                                  {{kNan}, kNan},
                                  {{kSubnormal}, kInfinity},
                                  {{-kSubnormal}, -kInfinity},
                                  {{0x1p127F}, 0},
                                  {{-0x1p127F}, -0.0F},
                              });
}

TEST(Math, ReciprocalIsWithinOneUlp) {
  Floats in = sample_positive_floats();
  for (std::size_t i = 0; i < in.size(); i += 3) in[i] = -in[i];
  const Floats out = kReciprocal.run(in, in.size());
  for (std::size_t i = 0; i < in.size(); ++i) {
    ASSERT_LE(ulps_from(1.0 / in[i], out[i]), 1) << "of " << in[i];
  }
}

const Probe<float> kTanh("tanh", {}, for_each_case(1, "ptx::tanh(x[0])"));

TEST(Math, TanhHandlesSpecialValuesAndKeepsSubnormals) {
  expect_exactly(kTanh, {
                            {{-kInfinity}, -1},
                            {{-0.0F}, -0.0F},
                            {{0}, 0},
                            {{kInfinity}, 1},
                            {{kNan}, kNan},
                            {{kSubnormal}, kSubnormal},
                            {{-kSubnormal}, -kSubnormal},
                        });
}

TEST(Math, TanhIsGoodToElevenBits) {
  Floats in = sample_positive_floats();
  for (std::size_t i = 0; i < in.size(); i += 3) in[i] = -in[i];
  const Floats out = kTanh.run(in, in.size());
  for (std::size_t i = 0; i < in.size(); ++i) {
    const double exact = std::tanh(double{in[i]});
    ASSERT_NEAR(out[i], exact, 0x1p-11 * std::abs(exact)) << "of " << in[i];
  }
}

// More than the ISA promises, but it is why a row with one key returns that key's value unchanged.
TEST(Math, ApproximationsAreExactWhereALoneKeyNeedsIt) {
  expect_exactly(kExp2, {{{1}, 2}, {{-3}, 0.125F}, {{127}, 0x1p127F}, {{-125}, 0x1p-125F}});
  expect_exactly(kLog2, {{{1}, 0}});  // at 0.125 a GPU is one step off, as the ISA allows
  expect_exactly(kReciprocal, {{{1}, 1}, {{-4}, -0.25F}, {{0x1p-100F}, 0x1p100F}});
}

const Probe<float, u32> kPackFp16("pack_fp16", {},
                                  for_each_case(2, "ptx::pack<Element::fp16>(x[0], x[1])"));
const Probe<float, u32> kPackBf16("pack_bf16", {},
                                  for_each_case(2, "ptx::pack<Element::bf16>(x[0], x[1])"));

struct Rounding {
  float value;
  u32 bits;
};

/// Packs each value with its negative, in both orders.
void expect_roundings(const Probe<float, u32>& pack, const std::vector<Rounding>& roundings) {
  Floats in;
  for (const auto& [value, bits] : roundings) in.insert(in.end(), {value, -value, -value, value});
  const Words out = pack.run(in, 2 * roundings.size());
  for (std::size_t i = 0; i < roundings.size(); ++i) {
    const auto [value, bits] = roundings[i];
    const u32 negated = bits | 0x8000;
    SCOPED_TRACE(concat(std::hexfloat, value));
    EXPECT_EQ(out[2 * i], bits | negated << 16);
    EXPECT_EQ(out[2 * i + 1], negated | bits << 16);
  }
}

TEST(Pack, PutsTheFirstValueInTheLowHalf) {
  kPackFp16.expect({1, -2}, {0xc000'3c00});
  kPackBf16.expect({1, -2}, {0xc000'3f80});
}

TEST(Pack, RoundsFp16ToNearestEven) {
  expect_roundings(kPackFp16, {
                                  {0, 0x0000},
                                  {1 + 0x1p-11F, 0x3c00},  // a tie
                                  {1 + 0x1p-11F + 0x1p-23F, 0x3c01},
                                  {1 + 0x3p-11F - 0x1p-23F, 0x3c01},
                                  {1 + 0x3p-11F, 0x3c02},  // a tie
                                  {2 - 0x1p-11F, 0x4000},  // a tie that carries into the exponent
                              });
}

TEST(Pack, RoundsBf16ToNearestEven) {
  expect_roundings(kPackBf16, {
                                  {0, 0x0000},
                                  {1 + 0x1p-8F, 0x3f80},  // a tie
                                  {1 + 0x1p-8F + 0x1p-23F, 0x3f81},
                                  {1 + 0x3p-8F - 0x1p-23F, 0x3f81},
                                  {1 + 0x3p-8F, 0x3f82},  // a tie
                                  {2 - 0x1p-8F, 0x4000},  // a tie that carries into the exponent
                              });
}

TEST(Pack, OverflowsToInfinity) {
  expect_roundings(kPackFp16, {
                                  {65504, 0x7bff},
                                  {65520 - 0x1p-8F, 0x7bff},
                                  {65520, 0x7c00},
                                  {kLargest, 0x7c00},
                                  {kInfinity, 0x7c00},
                              });
  expect_roundings(kPackBf16, {
                                  {0x1.fep127F, 0x7f7f},
                                  {0x1.fefffep127F, 0x7f7f},
                                  {0x1.ffp127F, 0x7f80},
                                  {kLargest, 0x7f80},
                                  {kInfinity, 0x7f80},
                              });
}

TEST(Pack, KeepsSubnormals) {
  expect_roundings(kPackFp16, {
                                  {kSubnormal, 0x0000},
                                  {0x1p-25F, 0x0000},
                                  {0x1.000002p-25F, 0x0001},
                                  {0x1p-24F, 0x0001},
                                  {0x3p-25F, 0x0002},
                                  {0x3ffp-24F, 0x03ff},
                                  {0x7ffp-25F, 0x0400},
                              });
  expect_roundings(kPackBf16, {
                                  {0x1p-134F, 0x0000},
                                  {0x1p-134F + 0x1p-149F, 0x0001},
                                  {0x1p-133F, 0x0001},
                                  {0x3p-134F, 0x0002},
                                  {0x7fp-133F, 0x007f},
                                  {0xffp-134F, 0x0080},
                              });
}

void expect_nans_survive(const Probe<float, u32>& pack, u32 infinity_bits) {
  // Truncation would make an infinity of the second, and a rounding carry a zero of the last two.
  for (const u32 nan_bits : {0x7fc00000U, 0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    const auto nan = std::bit_cast<float>(nan_bits);
    const Words out = pack.run({nan, 0, 0, nan}, 2);
    SCOPED_TRACE(concat(std::hex, nan_bits));
    EXPECT_GT(out[0] & 0x7fff, infinity_bits);
    EXPECT_EQ(out[0] >> 16, 0U);
    EXPECT_GT(out[1] >> 16 & 0x7fff, infinity_bits);
    EXPECT_EQ(out[1] & 0xffff, 0U);
  }
}

TEST(Pack, KeepsANanInItsOwnHalf) {
  expect_nans_survive(kPackFp16, 0x7c00);
  expect_nans_survive(kPackBf16, 0x7f80);
}

const Probe<> kFmaPairs("fma_pairs", {.threads = 4}, R"(
    const u32* x = in + 3 * thread;
    out[thread] = thread < 2 ? ptx::fma_pairs<Element::fp16>(x[0], x[1], x[2])
                             : ptx::fma_pairs<Element::bf16>(x[0], x[1], x[2]);
)");

/// In each format: 2 · 3 + 1 beside 1 · -1 + 3, and then an overflow beside 0.
TEST(FmaPairs, KeepsTheHalvesApart) {
  kFmaPairs.expect({0x40003c00, 0x4200bc00, 0x3c004200, 0x5c000000, 0x5c000000, 0,  //
                    0x40003f80, 0x4040bf80, 0x3f804040, 0x5f800000, 0x5f800000, 0},
                   {0x47004000, 0x7c000000, 0x40e04000, 0x7f800000});
}

const Probe<float> kMaxOfPositive("max_of_positive", {.threads = 4}, R"(
    out[thread] = ptx::max_of_positive(in[thread], in[thread + 1], in[thread + 2]);
)");

TEST(MaxOfPositive, TakesAnyOfTheThree) {
  kMaxOfPositive.expect({-0.0F, 0x1p-140F, 0, 3e38F, 0.5F, 2}, {0x1p-140F, 3e38F, 3e38F, 3e38F});
  kMaxOfPositive.expect({-9, -1, 0, -3e38F, -2, 5}, {0, 0, 0, 5});
}

const Probe<> kSelectBytes("select_bytes", {.threads = 4}, R"(
    const u32 low = 0x33221100, high = 0xf7e6d5c4;
    out[thread] = thread % 2 == 0 ? ptx::select_bytes(low, high, in[thread])
                                  : ptx::select_bytes(as_float(low), as_float(high), in[thread]);
)");

TEST(SelectBytes, TakesTheLowestByteFromTheLowestDigit) {
  kSelectBytes.expect({0x3210, 0x7654, 0x6420, 0x0075},
                      {0x33221100, 0xf7e6d5c4, 0xe6c42200, 0x0000f7d5});
}

const Probe<u32, float> kUnpackFp16("unpack_fp16", {.threads = 8}, R"(
    out[thread] = ptx::unpack<Element::fp16>(in[thread / 2], thread % 2);
)");
const Probe<u32, float> kUnpackBf16("unpack_bf16", {.threads = 8}, R"(
    out[thread] = ptx::unpack<Element::bf16>(in[thread / 2], thread % 2);
)");

/// The last pair holds a NaN and then -0.
void expect_unpacked(const Probe<u32, float>& unpack, const Words& pairs, const Floats& values) {
  const Floats out = unpack.run(pairs, 8);
  EXPECT_EQ(Floats(out.begin(), out.begin() + 6), values);
  EXPECT_TRUE(std::isnan(out[6]));
  EXPECT_EQ(std::bit_cast<u32>(out[7]), 0x80000000);
}

TEST(Unpack, TakesTheFirstValueFromTheLowHalfAndIsExact) {
  expect_unpacked(kUnpackFp16, {0xc000'3c01, 0x7bff'0001, 0xfc00'7c00, 0x8000'7c01},
                  {1 + 0x1p-10F, -2, 0x1p-24F, 65504, kInfinity, -kInfinity});
  expect_unpacked(kUnpackBf16, {0xc000'3f81, 0x7f7f'0001, 0xff80'7f80, 0x8000'7f81},
                  {1 + 0x1p-7F, -2, 0x1p-133F, 0x1.fep127F, kInfinity, -kInfinity});
}

}  // namespace
}  // namespace tileattn::conformance
