// The CPU's forward pass on e4m3 inputs.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "cpu_call.hpp"
#include "cpu_random_features.hpp"

namespace tileattn::cpu::test {
namespace {

using device::Fp8;

class CpuFp8 : public testing::TestWithParam<const InstructionSet*> {
 protected:
  static constexpr std::array kOutputDTypes{DType::fp32, DType::fp16, DType::bf16};

  // One length for the kernel of few queries, and one for the kernel of many.
  static constexpr std::array kLengths{1, 37};

  static const InstructionSet& isa() { return *GetParam(); }

  static void check(const Call& call) {
    call.run(isa(), 2);
    call.expect_results(isa(), call.expected());
  }
};

INSTANTIATE_TEST_SUITE_P(, CpuFp8, testing::ValuesIn(tested_instruction_sets()),
                         [](const auto& test) { return std::string(test.param->name); });

/// Gives each e4m3 input a number or a tensor, and makes its values about unit-normal again.
void add_random_scales(Call& call) {
  std::mt19937 random(call.spec.seed + 1);
  std::uniform_real_distribution<float> any_scale(0.01F, 0.02F);
  std::normal_distribution<double> stored(0, 60);
  const auto add = [&](Tensor& input, Scale& scale) {
    if (input.view().dtype != DType::e4m3) return;
    input.fill([&](const Axes&) { return stored(random); });
    scale = {.number = any_scale(random)};
    if (random() % 4 == 0) return;
    View view = call.operand(DType::fp32, {call.spec.batch, call.spec.kv_heads},
                             [&](const Axes&) { return any_scale(random); });
    for (int axis = 0; axis < 2; ++axis) view.strides[axis] *= random() % 4 == 0 ? 0 : 1;
    scale = scale_of(view);
  };
  add(call.q, call.q_scale);
  add(call.k, call.k_scale);
  add(call.v, call.v_scale);
}

/// Every eighth has keys enough for KV splits.
Spec random_fp8_spec(unsigned seed) {
  constexpr std::array kDTypes{DType::fp32, DType::fp16, DType::bf16};
  std::mt19937 random(seed);
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
  const auto coin = [&] { return up_to(2) == 1; };
  const bool is_long = seed % 8 == 0;
  const std::int64_t kv_heads = up_to(2);
  return {.dtype = kDTypes[seed % kDTypes.size()],
          .batch = up_to(2),
          .seq_q = coin() ? up_to(2) : up_to(is_long ? 12 : 60),
          .seq_k = is_long ? 3000 + up_to(1000) : up_to(300),
          .heads = kv_heads * up_to(3),
          .kv_heads = kv_heads,
          .dim = up_to(is_long ? 12 : 80),
          .dim_v = up_to(is_long ? 20 : 80),
          .causal = coin(),
          .layout = {.gap = up_to(3) - 1, .reversed = coin()},
          .seed = seed,
          .fp8 = coin() ? Fp8::kv : Fp8::qkv};
}

TEST(CpuFp8AtRandom, MatchesTheReferenceOnTheDequantisedInputs) {
  for (unsigned seed = 0; seed < 120; ++seed) {
    Call call(random_fp8_spec(seed));
    add_random_scales(call);
    if (seed % 5 != 0) add_random_features(call);
    const reference::Result expected = call.expected();
    for (const InstructionSet* isa : tested_instruction_sets()) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << isa->name);
      call.out.spoil();
      call.lse.spoil();
      call.run(*isa, 3);
      call.expect_results(*isa, expected);
    }
  }
}

TEST_P(CpuFp8, WidensEveryByteExactly) {
  const auto format = reference::Format::of(DType::e4m3);
  for (const DType dtype : kOutputDTypes) {
    for (const int seq_q : kLengths) {
      // With one key, the output is its value.
      Call call({.dtype = dtype, .seq_q = seq_q, .dim = 1, .dim_v = 256, .fp8 = Fp8::kv});
      auto* const bytes = static_cast<std::uint8_t*>(call.v.view().data);
      for (int bits = 0; bits < 256; ++bits) bytes[bits] = bits;
      call.run(isa());
      const std::vector<double> out = call.out.values();
      for (std::size_t i = 0; i < out.size(); ++i) {
        const double want = format.decode(i % 256);
        ASSERT_TRUE(out[i] == want || (std::isnan(out[i]) && std::isnan(want))) << i;
      }
    }
  }
}

TEST_P(CpuFp8, GivesTheBitsOfWideInputsIfTheScalesArePowersOfTwo) {
  for (const DType dtype : kOutputDTypes) {
    for (const int seq_q : kLengths) {
      Spec spec{.dtype = dtype, .seq_q = seq_q, .seq_k = 300, .dim = 40, .causal = true};
      Call wide(spec);
      spec.fp8 = Fp8::qkv;
      Call narrow(spec);
      narrow.q_scale.number = 4;
      narrow.k_scale.number = 0.5F;
      narrow.v_scale.number = 8;
      const auto dequantise = [](Tensor& to, const Tensor& from, const Scale& scale) {
        to.fill([&](const Axes& at) { return reference::load(from.view(), at) * scale.number; });
      };
      dequantise(wide.q, narrow.q, narrow.q_scale);
      dequantise(wide.k, narrow.k, narrow.k_scale);
      dequantise(wide.v, narrow.v, narrow.v_scale);
      wide.run(isa());
      narrow.run(isa());
      EXPECT_TRUE(narrow.out.bytes() == wide.out.bytes());
      EXPECT_TRUE(narrow.lse.bytes() == wide.lse.bytes());
    }
  }
}

TEST_P(CpuFp8, TakesScalesOfZeroAndTinyOnes) {
  for (const int seq_q : kLengths) {
    for (Scale Call::* const scale : {&Call::q_scale, &Call::k_scale, &Call::v_scale}) {
      for (const float number : {0.0F, 1e-35F}) {
        for (const bool has_terms : {false, true}) {
          Call call({.dtype = DType::bf16,
                     .seq_q = seq_q,
                     .seq_k = 150,
                     .causal = true,
                     .fp8 = Fp8::qkv});
          (call.*scale).number = number;
          if (has_terms) {
            call.options.alibi_slopes =
                call.operand(DType::fp32, {1, 1}, [](const Axes&) { return 0.1; });
            call.options.sinks = call.operand(DType::fp32, {1}, [](const Axes&) { return 2; });
          }
          check(call);
        }
      }
    }
  }
}

TEST_P(CpuFp8, TakesScalesWhoseProductIsBeyondFp32) {
  for (const int seq_q : kLengths) {
    for (const bool is_capped : {false, true}) {
      Call call({.dtype = DType::bf16, .seq_q = seq_q, .seq_k = 150, .dim = 2, .fp8 = Fp8::qkv});
      call.q_scale.number = call.k_scale.number = 1e30F;
      if (is_capped) call.options.softcap = 3;
      call.run(isa());
      const std::vector<double> expected = call.expected().out;
      EXPECT_TRUE(matches(call.out, expected, rounding_step(DType::bf16, expected)));
    }
  }
}

TEST_P(CpuFp8, IgnoresNaNInHiddenKeysAndShowsItInVisibleOnes) {
  const auto is_nan = [](double x) { return std::isnan(x); };
  for (const int seq_q : kLengths) {
    for (const std::uint8_t nan : {0x7f, 0xff}) {
      for (Tensor Call::* const input : {&Call::k, &Call::v}) {
        Call call({.dtype = DType::bf16, .seq_q = seq_q, .seq_k = 200, .dim = 5, .fp8 = Fp8::kv});
        const auto spoil_key = [&](int key) {
          std::fill_n(static_cast<std::uint8_t*>((call.*input).view().data) + key * 5, 5, nan);
        };
        call.options.key_range =
            call.operand(DType::int32, {1, 2}, [](const Axes& at) { return at[1] == 0 ? 3 : 190; });
        call.options.mask = call.operand(DType::boolean, {1, 1, seq_q, 200},
                                         [](const Axes& at) { return at[3] != 77; });
        check(call);
        const auto bits = call.out.bytes();
        for (const int key : {2, 77, 190}) spoil_key(key);
        call.run(isa());
        EXPECT_TRUE(call.out.bytes() == bits);

        spoil_key(78);
        call.run(isa());
        EXPECT_TRUE(std::ranges::all_of(call.out.values(), is_nan));
      }
    }
  }
}

TEST_P(CpuFp8, GivesADecodeOnPagesTheBitsOfADensePrefillIfBatchInvariant) {
  constexpr int kKeys = 170;
  constexpr int kPageSize = 10;
  constexpr int kPages = kKeys / kPageSize;
  for (const DType dtype : kOutputDTypes) {
    const Spec spec{.dtype = dtype,
                    .seq_q = kKeys,
                    .seq_k = kKeys,
                    .heads = 4,
                    .kv_heads = 2,
                    .dim = 24,
                    .causal = true,
                    .fp8 = Fp8::kv};
    Call call(spec);
    add_random_scales(call);
    call.options.batch_invariant = true;
    check(call);
    const std::vector<double> prefill = call.out.values();

    // The pages lie in reverse order, and their slots beyond the length hold NaN.
    Offsets table(kPages);
    for (int i = 0; i < kPages; ++i) table[i] = kPages - 1 - i;
    for (const std::int64_t length : {1, 55, 129, kKeys}) {
      Call decode(spec);
      decode.q.fill([&](const Axes& at) {
        return reference::load(call.q.view(), {0, length - 1, at[2], at[3]});
      });
      for (Tensor Call::* const input : {&Call::k, &Call::v}) {
        (decode.*input).fill([&](const Axes& at) {
          const std::int64_t key = table[at[1] / kPageSize] * kPageSize + at[1] % kPageSize;
          return key < length ? reference::load((call.*input).view(), {0, key, at[2], at[3]})
                              : reference::kNaN;
        });
      }
      Problem problem = decode.problem();
      problem.seq_q = 1;
      problem.k_scale = call.k_scale;
      problem.v_scale = call.v_scale;
      problem.batch_invariant = true;
      problem.k.batch_stride = problem.v.batch_stride = kPageSize * problem.k.row_stride;
      problem.cache = {.lengths = {.data = &length, .dtype = DType::int64},
                       .table = {.data = table.data(), .dtype = DType::int64, .key_stride = 1},
                       .pages = kPages,
                       .page_size = kPageSize};
      attention(problem, isa(), 1);
      const std::int64_t row = spec.heads * spec.dim_v;
      const auto expected = prefill.begin() + (length - 1) * row;
      EXPECT_TRUE(std::equal(expected, expected + row, decode.out.values().begin())) << length;
    }
  }
}

TEST_P(CpuFp8, GivesEachPackedSequenceItsOwnScales) {
  Call call({.dtype = DType::bf16,
             .batch = 3,
             .seq_q = 20,
             .seq_k = 50,
             .heads = 4,
             .kv_heads = 2,
             .fp8 = Fp8::qkv});
  add_random_scales(call);
  for (Scale* scale : {&call.q_scale, &call.k_scale, &call.v_scale}) {
    *scale = scale_of(call.operand(DType::fp32, {3, 2}, [](const Axes& at) {
      return 0.01 + 0.001 * static_cast<double>(2 * at[0] + at[1]);
    }));
  }
  const Offsets queries{0, 20, 40, 60};
  const Offsets keys{0, 50, 100, 150};
  Problem problem = packed(call, queries, keys);
  problem.seq_q = queries.back();
  problem.seq_k = keys.back();
  problem.lse = {};
  attention(problem, isa(), 2);
  const std::vector<double> expected = call.expected().out;
  EXPECT_TRUE(matches(call.out, expected, rounding_step(DType::bf16, expected)));
}

}  // namespace
}  // namespace tileattn::cpu::test
