// Each test declares the names that one C++ block of docs/cpp.md uses, and runs that block.
// Queries are 0, so a row's output is the mean of the values that it sees.
#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <tileattn/tileattn.hpp>

namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

using Floats = std::vector<float>;
using Bfloats = std::vector<std::uint16_t>;

void* const stream = nullptr;
std::byte* const memory = nullptr;  // the CPU needs no workspace

/// Exact for small whole numbers.
Bfloats bf16(const Floats& values) {
  Bfloats bits;
  for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value) >> 16);
  return bits;
}

tileattn::View fp32(Floats& values, const tileattn::Axes& shape) {
  return tileattn::View::contiguous(values.data(), tileattn::DType::fp32, shape);
}

tileattn::ConstView int64(const std::int64_t* values, const tileattn::Axes& shape) {
  return tileattn::ConstView::contiguous(values, tileattn::DType::int64, shape);
}

auto is_near(const Floats& expected) { return Pointwise(FloatNear(1e-5F), expected); }

TEST(Manual, Attention) {
  const std::int64_t batch = 1, seq = 3, heads = 1, dim = 1;
  Bfloats zeros(3), values = bf16({2, 4, 6}), result(3);
  void *q = zeros.data(), *k = zeros.data(), *v = values.data(), *out = result.data();
#include "cpp_1.inc"
  EXPECT_EQ(result, bf16({2, 3, 4}));
}

TEST(Manual, PackedSequences) {
  using tileattn::ConstView, tileattn::Device, tileattn::DType, tileattn::View;
  const std::int64_t batch = 2, total = 4, heads = 1, dim = 1;
  const std::int32_t offsets[] = {0, 2, 4};
  Bfloats zeros(4), values = bf16({2, 4, 6, 8}), result(4);
  void *q = zeros.data(), *k = zeros.data(), *v = values.data(), *out = result.data();
#include "cpp_2.inc"
  EXPECT_EQ(result, bf16({2, 3, 6, 7}));
}

TEST(Manual, Merge) {
  const tileattn::Axes row{1, 1, 1, 1}, sum{1, 1, 1};
  Floats a{4}, b{8}, log_3{std::log(3.0F)}, log_1{0}, result(1), log_sum(1);
  const auto out_a = fp32(a, row), out_b = fp32(b, row), out = fp32(result, row);
  const auto lse_a = fp32(log_3, sum), lse_b = fp32(log_1, sum), lse = fp32(log_sum, sum);
#include "cpp_3.inc"
  EXPECT_THAT(result, is_near({(3 * 4 + 1 * 8) / 4.0F}));
  EXPECT_THAT(log_sum, is_near({std::log(4.0F)}));
}

TEST(Manual, Training) {
  const tileattn::Axes shape{1, 3, 1, 1};
  const std::int64_t number = 1;
  const auto seed = int64(&number, {});
  Floats zeros(3), ones(3, 1), values{2, 4, 6}, result(3), log_sums(3), of_q(3), of_k(3), of_v(3);
  const auto q = fp32(zeros, shape), k = q, v = fp32(values, shape), d_out = fp32(ones, shape);
  const auto out = fp32(result, shape), lse = fp32(log_sums, {1, 1, 3});
  const auto d_q = fp32(of_q, shape), d_k = fp32(of_k, shape), d_v = fp32(of_v, shape);
  alignas(16) std::byte kept[48];
#include "cpp_4.inc"
  // The loss is the sum of the output. That is linear in v, whichever weights were dropped.
  const float loss = result[0] + result[1] + result[2];
  EXPECT_GT(loss, 0);
  EXPECT_NEAR(of_v[0] * 2 + of_v[1] * 4 + of_v[2] * 6, loss, 1e-5);
}

TEST(Manual, Serving) {
  // Pages hold one token. The old one is on page 1, and the new one is turned by a right angle.
  const tileattn::Axes token{1, 1, 1, 2}, cache{2, 1, 1, 2};
  const std::int64_t length = 2, pages[] = {1, 0};
  const auto lengths = int64(&length, {1}), table = int64(pages, {1, 2});
  Floats keys(4), values{0, 0, 2, 4}, cosines{1, 0}, sines{0, 1};
  const auto k_cache = fp32(keys, cache), v_cache = fp32(values, cache);
  const auto cos = fp32(cosines, {2, 1}), sin = fp32(sines, {2, 1});
  Floats query(2), key{1, 0}, value{4, 8}, result(2);
  const auto q = fp32(query, token), k = fp32(key, token), v = fp32(value, token);
  const auto out = fp32(result, token);
#include "cpp_5.inc"
  EXPECT_THAT(keys, ElementsAre(0, 1, 0, 0));
  EXPECT_THAT(result, is_near({3, 6}));
}

TEST(Manual, Fp8) {
  // Pages hold one token. The old one is on page 1, and its values are stored as 1 and 2.
  using Bytes = std::vector<std::uint8_t>;
  const tileattn::Axes cache{2, 1, 1, 2}, token{1, 1, 2}, row{1, 1, 1, 2};
  const std::int64_t length = 2, pages[] = {1, 0}, slot = 0;
  const tileattn::Paging paging{int64(&length, {1}), int64(pages, {1, 2})};
  const auto slots = int64(&slot, {1});
  Bytes keys(4), values{0, 0, 0x38, 0x40};
  const auto k_cache = tileattn::View::contiguous(keys.data(), tileattn::DType::e4m3, cache);
  const auto v_cache = tileattn::View::contiguous(values.data(), tileattn::DType::e4m3, cache);
  Floats query(2), key{0.05F, 1000}, value{4, 8}, scale{2}, result(2);
  const auto q = fp32(query, row), k = fp32(key, token), v = fp32(value, token);
  const auto out = fp32(result, row), scale_of_each_head = fp32(scale, {1});
#include "cpp_6.inc"
  EXPECT_THAT(keys, ElementsAre(0x38, 0x7e, 0, 0));
  EXPECT_THAT(result, is_near({3, 6}));
}

/// Only compiled: it needs a GPU, and would write to the user's tuning table.
[[maybe_unused]] void tune_and_precompile() {
#include "cpp_7.inc"
}

TEST(Manual, Functions) {
  // The second token gives the first three times its own weight. The third is another document.
  const tileattn::Axes shape{1, 3, 1, 1};
  const std::int64_t ids[] = {0, 0, 1};
  Floats zeros(3), values{4, 8, 2}, biases{0, std::log(3.0F)}, result(3);
  const auto q = fp32(zeros, shape), k = q, v = fp32(values, shape), out = fp32(result, shape);
  const auto document_ids = int64(ids, {1, 3});
  const auto table = fp32(biases, {1, 2});
#include "cpp_8.inc"
  EXPECT_THAT(result, is_near({4, 5, 2}));
}

}  // namespace
