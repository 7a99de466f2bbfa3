#include "tileattn/paged.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "expect_error.hpp"

namespace tileattn::test {
namespace {

/// Two requests with two new tokens each, on pages of 3 that hold NaN until they are written.
class Paged : public ::testing::Test {
 public:
  static constexpr int kDim = 6;
  static constexpr int kPages = 100;
  static constexpr int kPageSize = 3;
  static constexpr int kColumns = 48;
  static constexpr int kCapacity = kColumns * kPageSize;

  Paged() {
    for (int i = 0; i < 2 * kColumns; ++i) table[i] = (7 * i + 5) % kPages;
  }

  static std::vector<float> wave(std::size_t size, double step) {
    std::vector<float> numbers(size);
    for (std::size_t i = 0; i < size; ++i) numbers[i] = std::sin(step * static_cast<double>(i));
    return numbers;
  }

  static View floats(float* data, Axes shape) { return View::contiguous(data, DType::fp32, shape); }

  /// Keys and values alternate in one allocation.
  View cache(int which) {
    return {&memory[which * kDim],
            DType::fp32,
            {kPages, kPageSize, 1, kDim},
            {kPageSize * 2 * kDim, 2 * kDim, kDim, 1},
            Device::cpu()};
  }

  float* cached_key(int request, int position) {
    const int page = table[request * kColumns + position / kPageSize];
    return &memory[(page * kPageSize + position % kPageSize) * 2 * kDim];
  }

  void fill_cache() {
    for (int request = 0; request < 2; ++request) {
      for (int position = 0; position < lengths[request]; ++position) {
        const int first = (request * kCapacity + position) * kDim;
        std::copy_n(&keys[first], kDim, cached_key(request, position));
        std::copy_n(&values[first], kDim, cached_key(request, position) + kDim);
      }
    }
  }

  auto attend() {
    return [this] { attention_paged(q, k_cache, v_cache, out, paging, options); };
  }

  auto append() {
    return [this] { append_kv(k_cache, v_cache, k, v, paging, append_options); };
  }

  /// Each request alone, on its first `counts` keys.
  std::vector<float> dense_results(const std::vector<std::int64_t>& counts) {
    std::vector<float> expected(results.size());
    for (int request = 0; request < 2; ++request) {
      const Axes shape{1, counts[request], 1, kDim};
      attention(floats(&queries[request * 4 * kDim], {1, 2, 2, kDim}),
                floats(&keys[request * kCapacity * kDim], shape),
                floats(&values[request * kCapacity * kDim], shape),
                floats(&expected[request * 4 * kDim], {1, 2, 2, kDim}), options);
    }
    return expected;
  }

  [[nodiscard]] auto tokens_written() const {
    return std::ranges::count_if(memory, [](float x) { return !std::isnan(x); }) / (2 * kDim);
  }

  std::vector<float> queries = wave(8 * kDim, 0.7);
  std::vector<float> keys = wave(2 * kCapacity * kDim, 1.3);
  std::vector<float> values = wave(2 * kCapacity * kDim, 2.1);
  std::vector<float> results = std::vector<float>(8 * kDim, 9);
  std::vector<float> memory =
      std::vector<float>(kPages * kPageSize * 2 * kDim, std::numeric_limits<float>::quiet_NaN());
  std::vector<std::int32_t> table = std::vector<std::int32_t>(2 * kColumns);
  std::vector<std::int64_t> lengths{140, 4};

  View q = floats(queries.data(), {2, 2, 2, kDim});
  View out = floats(results.data(), {2, 2, 2, kDim});
  View k = floats(keys.data(), {2, 2, 1, kDim});
  View v = floats(values.data(), {2, 2, 1, kDim});
  View k_cache = cache(0);
  View v_cache = cache(1);
  Paging paging{.seqlens_k = ConstView::contiguous(lengths.data(), DType::int64, {2}),
                .page_table = ConstView::contiguous(table.data(), DType::int32, {2, kColumns})};
  AttentionOptions options;
  AppendOptions append_options;
};

TEST_F(Paged, AQueryWithOneIndexGetsThatKeysValue) {
  fill_cache();
  std::vector<std::int32_t> indices{-1, 139, 17, -1, 0, -8, -1, 3};
  options.key_indices = ConstView::contiguous(indices.data(), DType::int32, {2, 2, 2});
  attend()();
  for (int row = 0; row < 8; ++row) {
    const int key = std::max(indices[row / 2 * 2], indices[row / 2 * 2 + 1]);
    for (int column = 0; column < kDim; ++column)
      EXPECT_FLOAT_EQ(results[row * kDim + column], cached_key(row / 4, key)[kDim + column]);
  }
  indices[7] = 4;
  EXPECT_THAT(attend(), Refuses("key_indices[1, 1, 1]"));
}

TEST_F(Paged, AppendsKeysAloneByPositionOrBySlot) {
  append_kv(k_cache, k, paging);
  EXPECT_TRUE(std::equal(&keys[3 * kDim], &keys[4 * kDim], cached_key(1, 3)));
  const std::int32_t slot = table[0] * kPageSize + 1;
  append_kv_to_slots(k_cache, floats(keys.data(), {1, 1, kDim}),
                     {ConstView::contiguous(&slot, DType::int32, {1})});
  EXPECT_TRUE(std::equal(keys.data(), &keys[kDim], cached_key(0, 1)));
  EXPECT_EQ(std::ranges::count_if(memory, [](float x) { return !std::isnan(x); }), 5 * kDim);
}

TEST_F(Paged, GivesTheBitsOfDenseAttention) {
  fill_cache();
  table[kColumns + 2] = -5;
  options.causal = options.batch_invariant = true;
  attend()();
  EXPECT_EQ(results, dense_results(lengths));
  options.window.left = 30;
  attend()();
  EXPECT_EQ(results, dense_results(lengths));
}

TEST_F(Paged, TakesANegativeLengthButNoneBeyondTheCache) {
  k_cache = floats(keys.data(), {2, kCapacity, 1, kDim});
  v_cache = floats(values.data(), {2, kCapacity, 1, kDim});
  paging.page_table.reset();
  lengths[0] = std::numeric_limits<std::int64_t>::max();
  lengths[1] = -1;
  EXPECT_THAT(attend(), Refuses("but it must be from 2, the request's new tokens, to 144"));
  lengths[0] = kCapacity;
  attend()();
  EXPECT_EQ(results, dense_results({kCapacity, 0}));
}

TEST_F(Paged, RefusesAMissingPageUnlessItIsBehindTheWindow) {
  fill_cache();
  table[1] = kPages;
  EXPECT_THAT(attend(), Refuses("page_table[0, 1] is 100"));
  EXPECT_THAT(results, ::testing::Each(9.0F));
  options.window.left = 132;
  attend()();
  EXPECT_EQ(results, dense_results(lengths));
  options.window.left = 133;
  EXPECT_THAT(attend(), Refuses("page_table[0, 1] is 100"));
}

TEST_F(Paged, PackedRowsOutsideEveryRequestSeeNoKey) {
  fill_cache();
  std::vector<float> expected = dense_results(lengths);
  std::fill(expected.begin() + 6 * kDim, expected.end(), 0);
  const std::vector<std::int32_t> offsets{0, 2, 3};
  paging.cu_seqlens = ConstView::contiguous(offsets.data(), DType::int32, {3});
  q = floats(queries.data(), {4, 2, kDim});
  out = floats(results.data(), {4, 2, kDim});
  attend()();
  EXPECT_THAT(results, ::testing::Pointwise(::testing::FloatNear(1e-6F), expected));

  paging.cu_seqlens->shape[0] = 1;
  paging.seqlens_k.shape[0] = paging.page_table->shape[0] = 0;
  attend()();
  EXPECT_THAT(results, ::testing::Each(0.0F));
}

TEST_F(Paged, RefusesBeforeItWrites) {
  options.key_range = paging.seqlens_k;
  EXPECT_THAT(attend(), Refuses("key_range is given, but attention_paged takes none"));
  options = {};
  v_cache.strides[3] = 2;
  EXPECT_THAT(attend(), Refuses("v_cache with shape"));
  v_cache = k_cache;
  EXPECT_THAT(append(), Refuses("v_cache begins where k_cache does"));
  v_cache.data = &memory[1];
  EXPECT_THAT(append(), Refuses("v_cache overlaps k_cache"));
  out.data = memory.data();
  EXPECT_THAT(attend(), Refuses("out overlaps k_cache"));
  paging.page_table.reset();
  EXPECT_THAT(attend(), Refuses("without a page_table its first axis must be the batch, 2"));
  paging.seqlens_k.shape[0] = 1;
  EXPECT_THAT(attend(), Refuses("seqlens_k has shape (1,), but it must be (batch,) = (2,)"));
  paging.seqlens_k.dtype = DType::fp32;
  EXPECT_THAT(append(), Refuses("seqlens_k has dtype fp32", Error::Kind::type));
  EXPECT_THAT(results, ::testing::Each(9.0F));
  EXPECT_EQ(tokens_written(), 0);
}

TEST_F(Paged, CheckNamesTheBadEntry) {
  paging.check = true;
  table[kColumns + 1] = kPages;
  EXPECT_THAT(attend(), Refuses("page_table[1, 1] is 100"));
  lengths[1] = 1;
  EXPECT_THAT(append(), Refuses("seqlens_k[1] is 1, but it must be from 2"));
  append_options.rotary = Rotary{floats(keys.data(), {9, 1}), floats(keys.data(), {9, 1})};
  EXPECT_THAT(append(), Refuses("seqlens_k[0] is 140, but rotary_cos has only 9 positions"));
  EXPECT_EQ(tokens_written(), 0);
}

TEST_F(Paged, AppendWritesNothingIfATokenHasNoPlace) {
  lengths[1] = kCapacity + 1;
  EXPECT_THAT(append(), Refuses("seqlens_k[1] is 145"));
  lengths[1] = 5;
  table[kColumns + 1] = -1;
  EXPECT_THAT(append(), Refuses("page_table[1, 1] is -1"));
  EXPECT_EQ(tokens_written(), 0);
}

TEST_F(Paged, AppendLeavesOutTokensBeforeARequestsStart) {
  lengths[0] = std::numeric_limits<std::int64_t>::min();
  lengths[1] = 1;
  append()();
  EXPECT_EQ(tokens_written(), 1);
  EXPECT_EQ(cached_key(1, 0)[kDim], values[3 * kDim]);
}

TEST_F(Paged, AppendTurnsTheFirstElementsOfAKey) {
  // RoPE rotates both pairs by 90 degrees at position 2.
  lengths[0] = 0;
  std::vector<float> cos{1, 1, 1, 1, 0, 0, 1, 1};
  std::vector<float> sin{0, 0, 0, 0, 1, 1, 0, 0};
  append_options.rotary = Rotary{floats(cos.data(), {4, 2}), floats(sin.data(), {4, 2})};
  const float* x = &keys[2 * kDim];
  append()();
  EXPECT_THAT(std::vector(cached_key(1, 2), cached_key(1, 2) + kDim),
              ::testing::ElementsAre(-x[2], -x[3], x[0], x[1], x[4], x[5]));
  append_options.rotary->interleaved = true;
  append()();
  EXPECT_THAT(std::vector(cached_key(1, 2), cached_key(1, 2) + kDim),
              ::testing::ElementsAre(-x[1], x[0], -x[3], x[2], x[4], x[5]));
  EXPECT_EQ(cached_key(1, 2)[kDim], values[2 * kDim]);
  EXPECT_EQ(tokens_written(), 2);
}

TEST_F(Paged, RotatesQueriesIntoAnOutputOfTheirOwn) {
  std::vector<float> cos{1, 0};
  std::vector<float> sin{0, 1};
  const Rotary rotary{floats(cos.data(), {2, 1}), floats(sin.data(), {2, 1})};
  const std::vector<std::int32_t> entries{1, 0};
  const auto positions = ConstView::contiguous(entries.data(), DType::int32, {2, 1});
  apply_rope(q, out, positions, rotary);
  std::vector<float> expected = queries;
  for (int first = 0; first < 4 * kDim; first += kDim) {
    expected[first] = -queries[first + 1];
    expected[first + 1] = queries[first];
  }
  EXPECT_EQ(results, expected);
  EXPECT_THROW(apply_rope(out, out, positions, rotary), Error);
}

}  // namespace
}  // namespace tileattn::test
