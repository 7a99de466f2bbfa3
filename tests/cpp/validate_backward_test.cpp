#include "core/validate/attention.hpp"

#include <gmock/gmock.h>

#include <array>
#include <cstddef>
#include <span>
#include <utility>

#include "expect_error.hpp"
#include "tileattn/backward.hpp"

namespace tileattn::test {
namespace {

using testing::Each;

constexpr Error::Kind kType = Error::Kind::type;

/// A valid call that each test spoils in one way. Nothing may be written when it is refused.
class BackwardValidation : public testing::Test {
  using Slot = std::array<float, 256>;
  static constexpr float kUntouched = 0.5F;

  alignas(16) std::array<Slot, 16> memory_{};
  std::size_t slots_used_ = 0;

 public:
  void TearDown() override {
    for (const Slot& slot : std::span(memory_).first(slots_used_)) {
      EXPECT_THAT(slot, Each(kUntouched));
    }
  }

  /// Memory that no other view has.
  View fresh(Axes shape) {
    Slot& slot = memory_.at(slots_used_++);
    slot.fill(kUntouched);
    return View::contiguous(slot.data(), DType::fp32, shape);
  }

  /// Makes the call with `field` set to `value`, and puts it back.
  template <class Field, class Value>
  auto call_with(Field& field, Value value) {
    return [this, &field, value] {
      const Field original = std::exchange(field, value);
      const BackwardTensors spoiled = tensors;
      const AttentionOptions spoiled_options = options;
      field = original;
      attention_backward(spoiled, spoiled_options);
    };
  }

  BackwardTensors tensors{.q = fresh({2, 3, 4, 8}),
                          .k = fresh({2, 5, 2, 8}),
                          .v = fresh({2, 5, 2, 4}),
                          .out = fresh({2, 3, 4, 4}),
                          .lse = fresh({2, 4, 3}),
                          .d_out = fresh({2, 3, 4, 4}),
                          .d_lse = fresh({2, 4, 3}),
                          .d_q = fresh({2, 3, 4, 8}),
                          .d_k = fresh({2, 5, 2, 8}),
                          .d_v = fresh({2, 5, 2, 4}),
                          .d_bias = fresh({4, 1, 5}),
                          .d_sinks = fresh({4})};
  AttentionOptions options{.sinks = fresh({4}), .bias = fresh({4, 1, 5})};
};

TEST_F(BackwardValidation, RefusesSavedMemoryThatIsUnfit) {
  const auto memory = [](const ConstView& view, std::size_t bytes) {
    return std::span(static_cast<std::byte*>(const_cast<void*>(view.data)), bytes);
  };
  const std::size_t bytes = saved_bytes(tensors.q, tensors.v);
  EXPECT_EQ(bytes, 2 * 3 * 4 * 8);
  EXPECT_THAT(call_with(options.saved, memory(fresh({64}), bytes - 1)),
              Refuses("saved has 191 bytes, but this call needs 192; see saved_bytes()"));
  EXPECT_THAT(call_with(options.saved, memory(tensors.d_q, bytes)), Refuses("d_q overlaps saved"));

  const View out = fresh(tensors.out.shape);
  options.saved = memory(out, bytes);
  EXPECT_THAT([&] { attention(tensors.q, tensors.k, tensors.v, out, options); },
              Refuses("saved overlaps out"));
}

TEST_F(BackwardValidation, RefusesWrongShapes) {
  EXPECT_THAT(call_with(tensors.k.shape, Axes{2, 5, 2, 4}), Refuses("k has shape (2, 5, 2, 4)"));
  EXPECT_THAT(call_with(tensors.out.shape, Axes{2, 3, 4, 8}),
              Refuses("out has shape (2, 3, 4, 8), but it must be (2, 3, 4, 4)"));
  EXPECT_THAT(call_with(tensors.lse.shape, Axes{2, 3, 4}),
              Refuses("lse has shape (2, 3, 4), but it must be (2, 4, 3)"));
  EXPECT_THAT(call_with(tensors.d_out.shape, Axes{}), Refuses("d_out has shape ()"));
  EXPECT_THAT(call_with(tensors.d_lse->shape, Axes{4, 3}), Refuses("d_lse has shape (4, 3)"));
  EXPECT_THAT(call_with(tensors.d_q.shape[1], 2), Refuses("d_q has shape (2, 2, 4, 8)"));
  EXPECT_THAT(call_with(tensors.d_k.shape[2], 4), Refuses("d_k has shape (2, 5, 4, 8)"));
  EXPECT_THAT(call_with(tensors.d_v.shape[3], 8), Refuses("d_v has shape (2, 5, 2, 8)"));
  EXPECT_THAT(call_with(tensors.d_bias->shape[1], 3),
              Refuses("d_bias has shape (4, 3, 5), but it must be (4, 1, 5)"));
  EXPECT_THAT(call_with(tensors.d_sinks->shape[0], 2), Refuses("d_sinks has shape (2,)"));
}

TEST_F(BackwardValidation, RefusesWrongDTypesAndDevices) {
  EXPECT_THAT(call_with(tensors.lse.dtype, DType::bf16),
              Refuses("lse has dtype bf16, but it must be fp32", kType));
  EXPECT_THAT(call_with(tensors.d_out.dtype, DType::fp16), Refuses("d_out has dtype fp16", kType));
  EXPECT_THAT(call_with(tensors.d_bias->dtype, DType::bf16),
              Refuses("d_bias has dtype bf16", kType));
  EXPECT_THAT(call_with(tensors.d_k.device, Device::cuda()),
              Refuses("d_k is on cuda:0, but q is on cpu"));
}

TEST_F(BackwardValidation, RefusesWhatItCannotAddress) {
  EXPECT_THAT(call_with(tensors.d_out.strides[3], 0), Refuses("d_out with shape (2, 3, 4, 4)"));
  EXPECT_THAT(call_with(tensors.d_v.strides, Axes{1, 2, 10, 20}),
              Refuses("its last axis must have stride 1"));
  EXPECT_THAT(call_with(tensors.d_q.data, nullptr),
              Refuses("d_q has shape (2, 3, 4, 8), but its data is null"));
  EXPECT_THAT(call_with(tensors.d_sinks->data, static_cast<char*>(tensors.d_sinks->data) + 1),
              Refuses("aligned to 4 bytes"));
}

TEST_F(BackwardValidation, RefusesAGradientWithoutItsOperand) {
  EXPECT_THAT(call_with(options.bias, std::nullopt),
              Refuses("d_bias is given, but the options have no bias"));
  EXPECT_THAT(call_with(options.sinks, std::nullopt),
              Refuses("d_sinks is given, but the options have no sinks"));
}

TEST_F(BackwardValidation, RefusesGradientsThatOverlapAnything) {
  EXPECT_THAT(call_with(tensors.q.data, tensors.d_q.data), Refuses("d_q overlaps q"));
  EXPECT_THAT(call_with(tensors.out.data, tensors.d_k.data), Refuses("d_k overlaps out"));
  EXPECT_THAT(call_with(tensors.lse.data, tensors.d_k.data), Refuses("d_k overlaps lse"));
  EXPECT_THAT(call_with(tensors.d_out.data, tensors.d_v.data), Refuses("d_v overlaps d_out"));
  EXPECT_THAT(call_with(tensors.d_lse->data, tensors.d_sinks->data),
              Refuses("d_sinks overlaps d_lse"));
  EXPECT_THAT(call_with(options.bias->data, tensors.d_bias->data), Refuses("d_bias overlaps bias"));
  EXPECT_THAT(call_with(tensors.d_v.data, tensors.d_k.data), Refuses("d_v overlaps d_k"));
  EXPECT_THAT(call_with(tensors.d_sinks->data, tensors.d_bias->data),
              Refuses("d_sinks overlaps d_bias"));
  EXPECT_THAT(call_with(tensors.d_bias->strides[0], 0),
              Refuses("d_bias has shape (4, 1, 5) and strides (0, 5, 1), so its elements overlap"));
  const Dropout dropout{0.5, ConstView::contiguous(tensors.d_q.data, DType::int64, {})};
  EXPECT_THAT(call_with(options.dropout, dropout), Refuses("d_q overlaps dropout's seed"));
}

TEST_F(BackwardValidation, RefusesABadWorkspace) {
  // The CPU needs none, so this takes the steps of a call on a GPU.
  const auto adopt = [&](void* data, std::size_t bytes) {
    return [this, data, bytes] {
      options.workspace = {static_cast<std::byte*>(data), bytes};
      BackwardProblem problem = check_backward({tensors, options});
      check_backward_workspace(problem, {tensors, options}, 64);
      return problem.workspace;
    };
  };
  auto* const spare = static_cast<char*>(fresh({256}).data);
  EXPECT_EQ(adopt(spare, 64)(), spare);
  EXPECT_THAT(adopt(nullptr, 0), Refuses("workspace has 0 bytes, but this call needs 64"));
  EXPECT_THAT(adopt(spare, 63), Refuses("workspace has 63 bytes"));
  EXPECT_THAT(adopt(spare + 8, 64), Refuses("aligned to 16 bytes"));
  EXPECT_THAT(adopt(tensors.d_v.data, 64), Refuses("workspace overlaps d_v"));
  tensors.d_out.data = spare;
  EXPECT_THAT(adopt(spare, 64), Refuses("workspace overlaps d_out"));
}

TEST_F(BackwardValidation, NeedsNoWorkspaceOnTheCpu) {
  EXPECT_EQ(backward_workspace_bytes(tensors, options), 0U);
}

TEST_F(BackwardValidation, GivesSummedAxesAStrideOfZero) {
  const BackwardProblem problem = check_backward({tensors, options});
  const auto strides = [](const SummedGradient& gradient) {
    return std::array{gradient.batch_stride, gradient.head_stride, gradient.row_stride,
                      gradient.key_stride};
  };
  EXPECT_THAT(strides(problem.d_bias), testing::ElementsAre(0, 5, 0, 1));
  EXPECT_THAT(strides(problem.d_sinks), testing::ElementsAre(0, 1, 0, 0));
}

TEST_F(BackwardValidation, RefusesDenseTensorsAsPacked) {
  View offsets = fresh({3});
  offsets.dtype = DType::int32;
  const auto call = [&] { attention_varlen_backward(tensors, {offsets, offsets}, options); };
  EXPECT_THAT(call, Refuses("q must have the 3 axes (total_q, heads, dim)"));
}

}  // namespace
}  // namespace tileattn::test
