#include "core/views.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <random>
#include <set>
#include <vector>

#include "core/describe.hpp"

namespace tileattn::test {
namespace {

class RandomViews : public ::testing::Test {
 protected:
  ConstView draw() {
    const auto between = [&](int low, int high) {
      return std::uniform_int_distribution<std::int64_t>(low, high)(random_);
    };
    return {.data = memory_.data() + 2048 + 2 * between(-40, 40),
            .dtype = between(0, 1) == 0 ? DType::fp16 : DType::fp32,
            .shape = {between(1, 3), between(1, 3), between(1, 3)},
            .strides = {between(-40, 40), between(-12, 12), between(-3, 3)},
            .device = {}};
  }

  static std::vector<const char*> bytes_of(const ConstView& view) {
    std::vector<const char*> bytes;
    const std::int64_t size = size_of(view.dtype);
    for (int i = 0; i < view.shape[0] * view.shape[1] * view.shape[2] * size; ++i) {
      std::int64_t rest = i / size;
      std::int64_t offset = 0;
      for (int axis = 0; axis < 3; rest /= view.shape[axis++]) {
        offset += rest % view.shape[axis] * view.strides[axis];
      }
      bytes.push_back(static_cast<const char*>(view.data) + offset * size + i % size);
    }
    return bytes;
  }

 private:
  std::mt19937 random_{7};
  std::array<char, 4096> memory_{};
};

TEST_F(RandomViews, OverlapIsExact) {
  int overlapping = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const ConstView a = draw();
    const ConstView b = draw();
    const auto a_bytes = bytes_of(a);
    const auto b_bytes = bytes_of(b);
    const bool expected = std::ranges::find_first_of(a_bytes, b_bytes) != a_bytes.end();
    overlapping += expected ? 1 : 0;
    ASSERT_EQ(overlap(a, b), expected) << a.shape << a.strides << b.shape << b.strides;
  }
  EXPECT_GT(overlapping, 400);
  EXPECT_LT(overlapping, 3600);
}

TEST_F(RandomViews, SelfOverlapIsNeverMissed) {
  for (int trial = 0; trial < 4000; ++trial) {
    const ConstView view = draw();
    const auto bytes = bytes_of(view);
    if (std::set(bytes.begin(), bytes.end()).size() < bytes.size()) {
      ASSERT_TRUE(overlaps_itself(view)) << view.shape << view.strides;
    }
  }
}

TEST(Overlap, SlicesOfALargeFusedTensorAreApart) {
  const std::vector<std::uint16_t> first_token(3UL * 32 * 128);
  const auto slice = [&](std::int64_t first_element) {
    return ConstView{.data = first_token.data() + first_element,
                     .dtype = DType::bf16,
                     .shape = {4096, 65536, 32, 128},
                     .strides = {65536L * 3 * 4096, 3L * 4096, 128, 1},
                     .device = {}};
  };
  EXPECT_FALSE(overlap(slice(0), slice(4096)));
  EXPECT_TRUE(overlap(slice(0), slice(4095)));
  EXPECT_FALSE(overlaps_itself(slice(0)));
}

}  // namespace
}  // namespace tileattn::test
