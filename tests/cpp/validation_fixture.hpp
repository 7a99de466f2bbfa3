#pragma once

#include <gmock/gmock.h>

#include <array>

#include "tileattn/attention.hpp"

namespace tileattn::test {

/// A valid call that each test spoils in one way. Nothing may be written when it is refused.
class Validation : public ::testing::Test {
 public:
  void TearDown() override { EXPECT_THAT(memory_[3], ::testing::Each(0.0F)); }

  auto call() {
    return [this] { attention(q, k, v, out, options); };
  }

  auto packed_call() {
    return [this] { attention_varlen(q, k, v, out, packing, options); };
  }

  /// Drops the batch axes.
  void pack() {
    q = view(0, {6, 4, 16});
    k = view(1, {10, 2, 16});
    v = view(2, {10, 2, 16});
    out = view(3, {6, 4, 16});
  }

  void move_to_gpu() {
    for (View* view : {&q, &k, &v, &out}) {
      view->device = Device::cuda();
      view->dtype = DType::bf16;
    }
  }

  /// Memory that no other view has.
  View operand(Axes shape, DType dtype = DType::fp32) {
    return View::contiguous(memory_[5].data(), dtype, shape);
  }

  View view(int slot, Axes shape) {
    if (slot < 3) memory_[slot].fill(1);
    return View::contiguous(memory_[slot].data(), DType::fp32, shape);
  }

 private:
  alignas(16) std::array<std::array<float, 2048>, 6> memory_{};

 public:
  View q = view(0, {2, 3, 4, 16});
  View k = view(1, {2, 5, 2, 16});
  View v = view(2, {2, 5, 2, 16});
  View out = view(3, {2, 3, 4, 16});
  AttentionOptions options;
  Packing packing{operand({3}, DType::int32), operand({3}, DType::int64)};
};

}  // namespace tileattn::test
