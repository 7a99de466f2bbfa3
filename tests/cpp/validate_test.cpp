#include "core/validate/attention.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "device/shared/variant.hpp"
#include "expect_error.hpp"
#include "util/text.hpp"
#include "validation_fixture.hpp"

namespace tileattn::test {
namespace {

TEST_F(Validation, Rank) {
  q = view(0, {3, 4, 16});
  EXPECT_THAT(call(), Refuses("q must have the 4 axes (batch, seq_q, heads, dim), but its shape is "
                              "(3, 4, 16)"));
  EXPECT_THAT([] { return Axes({1, 2, 3, 4, 5}); }, Refuses("at most 4 axes"));
}

TEST_F(Validation, MalformedViews) {
  const View good = k;
  k.data = nullptr;
  EXPECT_THAT(call(), Refuses("its data is null"));
  k = good;
  k.shape[1] = -5;
  EXPECT_THAT(call(), Refuses("k has a negative size"));
  k = good;
  k.strides[1] = std::int64_t{1} << 62;
  EXPECT_THAT(call(), Refuses("spans more than"));
  k.strides = {1};
  EXPECT_THAT(call(), Refuses("do not match"));
}

TEST_F(Validation, ShapesThatDisagree) {
  v = view(2, {2, 6, 2, 16});
  EXPECT_THAT(call(), Refuses("v has shape (2, 6, 2, 16)"));
  k = view(1, {2, 6, 2, 8});
  EXPECT_THAT(call(), Refuses("k has shape (2, 6, 2, 8)"));
  k = view(1, {2, 5, 3, 16});
  v = view(2, {2, 5, 3, 16});
  EXPECT_THAT(call(), Refuses("q has 4 heads, which is not a multiple of the 3"));
}

TEST_F(Validation, DtypesAndDevicesThatDisagree) {
  v.dtype = DType::fp16;
  EXPECT_THAT(call(), Refuses("v has dtype fp16, but q has fp32", Error::Kind::type));
  k.device = Device::cuda(1);
  EXPECT_THAT(call(), Refuses("k is on cuda:1, but q is on cpu"));
}

TEST_F(Validation, QueriesThatAreNotFloats) {
  for (const DType dtype : {DType::int32, DType::int64, DType::boolean}) {
    q.dtype = k.dtype = v.dtype = out.dtype = dtype;
    EXPECT_THAT(call(), Refuses("but it must be fp16, bf16", Error::Kind::type));
  }
}

TEST_F(Validation, Scale) {
  for (const double scale : {std::nan(""), HUGE_VAL, -1e300}) {
    options.scale = scale;
    EXPECT_THAT(call(), Refuses("must be finite"));
  }
}

TEST_F(Validation, Outputs) {
  const View good = out;
  out.shape[1] = 2;
  EXPECT_THAT(call(), Refuses("out has shape (2, 2, 4, 16), but it must be (2, 3, 4, 16)"));
  out = good;
  out.strides[2] = 0;
  EXPECT_THAT(call(), Refuses("its elements overlap each other"));
  out = q;
  EXPECT_THAT(call(), Refuses("out overlaps q"));
  out = good;
  options.lse = view(4, {2, 3, 4});
  EXPECT_THAT(call(), Refuses("lse has shape (2, 3, 4), but it must be (2, 4, 3)"));
  options.lse = view(3, {2, 4, 3});
  EXPECT_THAT(call(), Refuses("lse overlaps out"));
  options.lse = view(4, {2, 4, 3});
  options.max_scores = view(4, {2, 3, 4});
  EXPECT_THAT(call(), Refuses("max_scores has shape (2, 3, 4), but it must be (2, 4, 3)"));
  options.max_scores = view(3, {2, 4, 3});
  EXPECT_THAT(call(), Refuses("max_scores overlaps out"));
  options.max_scores = options.lse;
  EXPECT_THAT(call(), Refuses("max_scores overlaps lse"));
}

TEST_F(Validation, AnOutputOnAnOperand) {
  const auto in = [&](int slot, Axes shape, DType dtype) {
    return View::contiguous(view(slot, {}).data, dtype, shape);
  };
  for (const auto& [slot, name] : {std::pair{3, "out"}, {4, "lse"}}) {
    const auto expect_overlap = [&, written = name](const AttentionOptions& given, auto operand) {
      options = given;
      options.lse = view(4, {2, 4, 3});
      EXPECT_THAT(call(), Refuses(concat(written, " overlaps ", operand)));
    };
    expect_overlap({.alibi_slopes = in(slot, {4}, DType::fp32)}, "alibi_slopes");
    expect_overlap({.sinks = in(slot, {4}, DType::fp32)}, "sinks");
    expect_overlap({.bias = in(slot, {}, DType::fp32)}, "bias");
    expect_overlap({.mask = in(slot, {5}, DType::boolean)}, "mask");
    expect_overlap({.q_offset = in(slot, {2}, DType::int32)}, "q_offset");
    expect_overlap({.key_range = in(slot, {2, 2}, DType::int64)}, "key_range");
  }
  pack();
  options = {};
  packing.cu_seqlens_k.data = out.data;
  EXPECT_THAT(packed_call(), Refuses("out overlaps cu_seqlens_k"));
  packing.cu_seqlens_q.data = out.data;
  EXPECT_THAT(packed_call(), Refuses("out overlaps cu_seqlens_q"));
}

TEST_F(Validation, AViewThatWasLeftOut) {
  pack();
  packing.cu_seqlens_k = {};
  EXPECT_THAT(packed_call(), Refuses("cu_seqlens_k is not set"));
}

TEST_F(Validation, Workspace) {
  const auto bytes_of = [](const View& view) {
    return std::span(static_cast<std::byte*>(view.data), 32);
  };
  const auto adopt = [&] {
    Problem problem = check_inputs({q, k, v, options});
    check_workspace(problem, {q, k, v, options}, out, 16);
    return problem.workspace;
  };
  EXPECT_EQ(adopt(), nullptr);

  const View spare = operand({8});
  options.lse = view(4, {2, 4, 3});
  options.workspace = bytes_of(spare).first(4);
  EXPECT_THAT(adopt, Refuses("workspace has 4 bytes, but this call needs 16; see attention_work"));
  options.workspace = {static_cast<std::byte*>(nullptr), 64};
  EXPECT_THAT(adopt, Refuses("workspace has 64 bytes, but its data is null"));
  options.workspace = bytes_of(spare).subspan(4);
  EXPECT_THAT(adopt, Refuses("must be aligned to 16 bytes"));
  for (const auto& [name, other] : {std::pair{"k", k}, {"out", out}, {"lse", *options.lse}}) {
    options.workspace = bytes_of(other);
    EXPECT_THAT(adopt, Refuses(concat("workspace overlaps ", name)));
  }

  options.workspace = bytes_of(spare);
  EXPECT_EQ(adopt(), spare.data);
}

TEST_F(Validation, AWorkspaceIsOfNoUseOnTheCpu) {
  q = view(0, {2, 1, 4, 16});
  k.shape[1] = v.shape[1] = 1000;
  k.strides[1] = v.strides[1] = 0;
  EXPECT_EQ(attention_workspace_bytes(q, k, v), 0U);
  pack();
  packing.cu_seqlens_q = packing.cu_seqlens_k = operand({100}, DType::int32);
  EXPECT_EQ(attention_workspace_bytes(q, k, v, packing), 0U);
}

TEST_F(Validation, PackedShapes) {
  EXPECT_THAT(packed_call(), Refuses("q must have the 3 axes (total_q, heads, dim)"));
  pack();
  options.lse = view(4, {6, 4});
  EXPECT_THAT(packed_call(), Refuses("lse has shape (6, 4), but it must be (4, 6)"));
  out.shape[0] = 5;
  EXPECT_THAT(packed_call(), Refuses("out has shape (5, 4, 16), but it must be (6, 4, 16)"));
  v.shape[0] = 9;
  EXPECT_THAT(packed_call(), Refuses("v has shape (9, 2, 16)"));
  k.shape[2] = 8;
  EXPECT_THAT(packed_call(), Refuses("k has shape (10, 2, 8), but its dim must equal"));
}

TEST_F(Validation, AStridedLastAxis) {
  k.strides[3] = 2;
  EXPECT_THAT(call(), Refuses("k with shape (2, 5, 2, 16) and strides (160, 32, 16, 2) cannot be "
                              "used in place: its last axis must have stride 1"));
}

TEST_F(Validation, WhatTheGpuCannotAddress) {
  move_to_gpu();
  v.data = static_cast<char*>(v.data) + 2;
  EXPECT_THAT(call(), Refuses("aligned to 16 bytes"));
  k.strides[1] = 36;
  EXPECT_THAT(call(), Refuses("strides must be multiples of 8"));
  q.shape[3] = k.shape[3] = 12;
  EXPECT_THAT(call(), Refuses("head dim must be a multiple of 8"));
  q.shape[3] = k.shape[3] = device::kLargestHeadDim + 8;
  EXPECT_THAT(call(), Refuses(concat("the GPU takes at most ", device::kLargestHeadDim)));
  q.dtype = k.dtype = v.dtype = DType::fp32;
  EXPECT_THAT(call(), Refuses("the GPU takes fp16 and bf16", Error::Kind::type));
}

TEST_F(Validation, AConfigThatDoesNotFit) {
  move_to_gpu();
  options.config = AmpereConfig{.dtype = DType::fp16, .d_head = 32};
  EXPECT_THAT(call(), Refuses("is for dtype fp16, but q has bf16"));
  options.config = AmpereConfig{.dtype = DType::bf16, .d_head = 64};
  EXPECT_THAT(call(), Refuses("has d_head 64, but head dim 16 needs d_head 32"));
}

}  // namespace
}  // namespace tileattn::test
