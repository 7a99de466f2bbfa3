// Appending on the CPU: quantising to e4m3, and slots.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "cpu_call.hpp"

namespace tileattn::cpu::test {
namespace {

/// One request's new tokens, which fill a contiguous cache unless there are slots.
struct Appending {
  Appending(DType dtype, DType cache_dtype, const Axes& shape)
      : length(shape[1]),
        k(dtype, shape, {.gap = 1}),
        v(dtype, shape, {}),
        k_cache(cache_dtype, shape, {}),
        v_cache(cache_dtype, shape, {.gap = 3}),
        problem{.dtype = dtype,
                .cache_dtype = cache_dtype,
                .device = {},
                .requests = {.batch = 1,
                             .new_tokens = length,
                             .capacity = length,
                             .cache = {.lengths = {.data = &length, .dtype = DType::int64}}},
                .kv_heads = shape[2],
                .dim = shape[3],
                .dim_v = shape[3],
                .k = rows<const void>(k),
                .v = rows<const void>(v),
                .k_cache = rows<void>(k_cache),
                .v_cache = rows<void>(v_cache)} {}

  template <class Void>
  static Rows<Void> rows(const Tensor& tensor) {
    const View& view = tensor.view();
    return {view.data, view.strides[0], view.strides[1], view.strides[2]};
  }

  /// Whether the cache holds `value(index)`, rounded, and its gaps are untouched.
  template <class Value>
  static bool holds(const Tensor& cache, Value value) {
    const View& view = cache.view();
    const auto gap = static_cast<int>(view.strides[2] - view.shape[3]);
    Tensor expected(view.dtype, view.shape, {.gap = gap});
    expected.fill(value);
    return cache.bytes() == expected.bytes();
  }

  std::int64_t length;
  Tensor k, v, k_cache, v_cache;
  AppendProblem problem;
};

TEST(CpuAppend, DividesEvery16BitNumberAndRoundsToTheNearestE4m3) {
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    Appending call(dtype, DType::e4m3, {1, 128, 2, 256});
    const auto number = [&](const Axes& at) {
      return static_cast<float>(
          reference::Format::of(dtype).decode(at[1] * 512 + at[2] * 256 + at[3]));
    };
    call.k.fill(number);
    call.v.fill(number);
    call.problem.v_scale.number = 7;  // its reciprocal would miss ties
    append(call.problem);
    EXPECT_TRUE(Appending::holds(call.k_cache, number));
    EXPECT_TRUE(Appending::holds(call.v_cache, [&](const Axes& at) { return number(at) / 7; }));
  }
}

TEST(CpuAppend, RoundsTheFp32NeighboursOfEveryTieApart) {
  const auto format = reference::Format::of(DType::e4m3);
  Appending call(DType::fp32, DType::e4m3, {1, 0x7e, 1, 3});
  call.k.fill([&](const Axes& at) {
    const auto tie = static_cast<float>(format.decode(at[1]) + format.decode(at[1] + 1)) / 2;
    return at[3] == 1 ? tie : std::nextafter(tie, at[3] == 0 ? 0.0F : 1e3F);
  });
  append(call.problem);
  EXPECT_TRUE(Appending::holds(call.k_cache, [&](const Axes& at) {
    return format.decode(at[1] + (at[3] == 1 ? at[1] % 2 : at[3] / 2));
  }));
}

TEST(CpuAppend, KeepsZeroAndSaturatesTheRestUnderAScaleOfZero) {
  Appending call(DType::bf16, DType::e4m3, {1, 1, 1, 3});
  call.k.fill([](const Axes& at) { return at[3] - 1; });
  call.problem.k_scale.number = 0;
  append(call.problem);
  EXPECT_EQ(call.k_cache.values(), (std::vector<double>{-448, 0, 448}));
}

TEST(CpuAppend, RotatesInFp32BeforeItAppliesEachHeadsScale) {
  for (const bool interleaved : {false, true}) {
    // These angles have so few bits that the rotation is exact in fp32, though not in bf16.
    constexpr float kCos = 0.8125F;
    constexpr float kSin = 0.59375F;
    constexpr int kPairs = 5;
    const std::vector<float> scales{0.013F, 0.021F};
    Appending call(DType::bf16, DType::e4m3, {1, 200, 2, 13});
    call.k.fill([](const Axes& at) {
      return static_cast<double>((at[1] * 89 + at[3] * 37) % 255 - 127) / 64;
    });
    call.problem.k_scale.tensor = {.data = scales.data(), .head_stride = 1};
    call.problem.rotary = {.cos = {.data = &kCos},
                           .sin = {.data = &kSin},
                           .pairs = kPairs,
                           .interleaved = interleaved};
    append(call.problem);
    EXPECT_TRUE(Appending::holds(call.k_cache, [&](const Axes& at) {
      const auto key = [&](std::int64_t column) {
        return static_cast<float>(reference::load(call.k.view(), {0, at[1], at[2], column}));
      };
      const std::int64_t own = at[3];
      if (own >= 2 * kPairs) return key(own) / scales[at[2]];
      const int distance = interleaved ? 1 : kPairs;
      const bool is_first = interleaved ? own % 2 == 0 : own < kPairs;
      const float partner = is_first ? -key(own + distance) : key(own - distance);
      return (key(own) * kCos + partner * kSin) / scales[at[2]];
    }));
  }
}

TEST(CpuAppend, PutsEachTokenInItsSlotAndSkipsNegativeOnes) {
  constexpr int kPageSize = 3;
  const Offsets slots{4, -1, 0, std::numeric_limits<std::int64_t>::min(), 5, 2};
  for (const DType dtype : {DType::fp32, DType::fp16, DType::bf16, DType::e4m3}) {
    for (const DType cache_dtype : {dtype, DType::e4m3}) {
      Appending call(dtype, cache_dtype, {1, 6, 2, 5});
      call.k.fill([](const Axes& at) { return at[1] + at[2] + at[3]; });
      call.v.fill([](const Axes& at) { return at[1] - at[2] - at[3]; });
      AppendProblem& problem = call.problem;
      problem.slots = {.data = slots.data(), .dtype = DType::int64, .batch_stride = 1};
      problem.requests.cache = {.pages = 2, .page_size = kPageSize};
      for (Rows<void>* cache : {&problem.k_cache, &problem.v_cache}) {
        cache->batch_stride = kPageSize * cache->row_stride;
      }
      append(problem);

      const auto expect_moved = [&](const Tensor& tokens, const Tensor& cache) {
        reference::for_each_index(cache.view().shape, [&](const Axes& at) {
          const std::int64_t token = std::ranges::find(slots, at[1]) - slots.begin();
          const double cached = reference::load(cache.view(), at);
          if (token == std::ssize(slots)) {
            EXPECT_TRUE(std::isnan(cached));
          } else {
            EXPECT_EQ(cached, reference::load(tokens.view(), {0, token, at[2], at[3]}));
          }
        });
      };
      expect_moved(call.k, call.k_cache);
      expect_moved(call.v, call.v_cache);
    }
  }
}

}  // namespace
}  // namespace tileattn::cpu::test
