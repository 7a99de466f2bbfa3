#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <tuple>

#include "core/validate/attention.hpp"
#include "core/validate/paging.hpp"
#include "expect_error.hpp"
#include "validation_fixture.hpp"

namespace tileattn::test {
namespace {

class Fp8Validation : public Validation {
 public:
  Fp8Validation() { k.dtype = v.dtype = DType::e4m3; }

  static constexpr auto kWrongType = Error::Kind::type;

  Problem problem(DType fp8_out = DType::bf16) {
    return check_inputs({q, k, v, options, nullptr, nullptr, fp8_out});
  }
};

TEST_F(Fp8Validation, TheProblemHasTheDtypeOfOut) {
  const auto dtypes = [](const Problem& checked) {
    return std::tuple(checked.dtype, checked.q_dtype(), checked.kv_dtype());
  };
  EXPECT_EQ(dtypes(problem()), std::tuple(DType::fp32, DType::fp32, DType::e4m3));
  q.dtype = DType::e4m3;
  EXPECT_EQ(dtypes(problem()), std::tuple(DType::bf16, DType::e4m3, DType::e4m3));
  EXPECT_EQ(dtypes(problem(DType::fp16)), std::tuple(DType::fp16, DType::e4m3, DType::e4m3));
}

TEST_F(Fp8Validation, Dtypes) {
  q.dtype = DType::e4m3;
  EXPECT_THAT(call(), Refuses("out has dtype fp32, but it must be fp16 or bf16", kWrongType));
  v.dtype = DType::fp32;
  EXPECT_THAT(call(), Refuses("v has dtype fp32, but k has e4m3", kWrongType));
  k.dtype = DType::fp32;
  EXPECT_THAT(call(), Refuses("k has dtype fp32, but q has e4m3", kWrongType));
}

TEST_F(Fp8Validation, LogitsFollowOut) {
  q.dtype = DType::e4m3;
  out.dtype = DType::bf16;
  options.sinks = operand({4}, DType::fp16);
  EXPECT_THAT(call(), Refuses("it must be fp32 or the dtype of out, bf16", kWrongType));
  EXPECT_EQ(problem(DType::fp16).sinks.dtype, DType::fp16);
  EXPECT_EQ(attention_workspace_bytes(q, k, v, options), 0U);
  options.sinks = operand({4}, DType::e4m3);
  EXPECT_THAT(call(), Refuses("sinks has dtype e4m3", kWrongType));
}

TEST_F(Fp8Validation, ScalesKeepTheirMemoryAndStrides) {
  q.dtype = DType::e4m3;
  View per_sequence = operand({2, 2});
  per_sequence.strides = {1, 7};
  options = {.q_scale = 0.0, .k_scale = operand({2}), .v_scale = per_sequence};
  const Problem checked = problem();
  const auto strides = [](const Scale& scale) {
    return Axes{scale.tensor.batch_stride, scale.tensor.head_stride};
  };
  EXPECT_EQ(checked.q_scale.number, 0);
  EXPECT_FALSE(checked.q_scale.tensor);
  EXPECT_EQ(strides(checked.k_scale), Axes({0, 1}));
  EXPECT_EQ(strides(checked.v_scale), Axes({1, 7}));
  EXPECT_EQ(checked.v_scale.tensor.data, per_sequence.data);
}

TEST_F(Fp8Validation, BadScales) {
  for (const double number : {-1.0, 1e39, HUGE_VAL, std::nan("")}) {
    options = {.k_scale = number};
    EXPECT_THAT(call(), Refuses("but a scale must be 0 or more, and finite in fp32"));
  }
  options = {.q_scale = 1.0};
  EXPECT_THAT(call(), Refuses("q_scale is given, but q has dtype fp32"));
  options = {.k_scale = operand({4})};
  EXPECT_THAT(call(),
              Refuses("k_scale has shape (4,), but it must broadcast to (batch, kv_heads)"));
  options = {.k_scale = operand({2}, DType::bf16)};
  EXPECT_THAT(call(), Refuses("k_scale has dtype bf16, but it must be fp32", kWrongType));
  options = {.k_scale = ConstView{}};
  EXPECT_THAT(call(), Refuses("k_scale is not set"));
  options = {.v_scale = ConstView::contiguous(out.data, DType::fp32, {2})};
  EXPECT_THAT(call(), Refuses("out overlaps v_scale"));
  const std::array<float, 4> entries{1, 1, -3, 1};
  options = {.v_scale = ConstView::contiguous(entries.data(), DType::fp32, {2, 2})};
  EXPECT_THAT(call(), Refuses("v_scale is -3 for sequence 1 and KV head 0"));
}

TEST_F(Fp8Validation, TrainingIsRefused) {
  options = {.dropout = Dropout{0.5, operand({}, DType::int64)}};
  EXPECT_THAT(call(), Refuses("dropout is given, but k has dtype e4m3"));
  options = {.saved = {static_cast<std::byte*>(operand({}).data), saved_bytes(q, v)}};
  EXPECT_THAT(call(), Refuses("saved is given, but k has dtype e4m3"));
  const BackwardTensors tensors{q, k, v, out, operand({2, 4, 3}), out, {}, q, k, v};
  EXPECT_THAT([&] { attention_backward(tensors); }, Refuses("has no backward", kWrongType));
}

TEST_F(Fp8Validation, RowsOnAGpuStartOn16Bytes) {
  move_to_gpu();
  k.dtype = v.dtype = DType::e4m3;
  v.strides[2] = 24;
  EXPECT_THAT(call(), Refuses("its strides must be multiples of 16 elements"));
  q.shape[3] = k.shape[3] = 8;
  EXPECT_THAT(call(), Refuses("the head dim of an e4m3 tensor must be a multiple of 16"));
  k.shape[1] = v.shape[1] = 0;
  EXPECT_THAT(call(), Refuses("the head dim of an e4m3 tensor must be a multiple of 16"));
}

TEST_F(Fp8Validation, TokensWithSlotsAreOneRequest) {
  const ConstView tokens = view(0, {3, 2, 16});
  const Slots slots{operand({3}, DType::int64)};
  const AppendOptions scaled{.k_scale = 0.5};
  const AppendProblem append = check_append({k, v, tokens, tokens, scaled, nullptr, &slots});
  EXPECT_EQ(std::tuple(append.dtype, append.cache_dtype), std::tuple(DType::fp32, DType::e4m3));
  EXPECT_EQ(std::tuple(append.k_scale.number, append.v_scale.number), std::tuple(0.5F, 1.0F));
  const Requests& requests = append.requests;
  EXPECT_EQ(Axes({requests.batch, requests.new_tokens, requests.capacity}), Axes({1, 3, 10}));
  EXPECT_EQ(append.slots.data, slots.indices.data);
}

TEST_F(Fp8Validation, BadSlotsWriteNothing) {
  // The fixture checks that the memory of `out` stays 0.
  const View k_cache = View::contiguous(out.data, DType::e4m3, k.shape);
  const ConstView tokens = view(0, {3, 2, 16});
  std::array<std::int32_t, 3> entries{4, -1, 10};
  Slots slots{ConstView::contiguous(entries.data(), DType::int32, {3})};
  AppendOptions append_options;
  const auto append = [&] {
    append_kv_to_slots(k_cache, v, tokens, tokens, slots, append_options);
  };
  EXPECT_THAT(append, Refuses("slots[2] is 10, but k_cache has only 10 slots"));
  entries[2] = 4;
  slots.check = true;
  EXPECT_THAT(append, Refuses("slots gives tokens 0 and 2 both the slot 4"));
  append_options = {.rotary = Rotary{operand({5, 8}), operand({5, 8})}};
  EXPECT_THAT(append, Refuses("rotary_cos is given, but slots tell no positions"));
  append_options = {.k_scale = ConstView::contiguous(k_cache.data, DType::fp32, {})};
  EXPECT_THAT(append, Refuses("k_cache overlaps k_scale"));
  slots.indices.data = k_cache.data;
  EXPECT_THAT(append, Refuses("k_cache overlaps slots"));
}

}  // namespace
}  // namespace tileattn::test
