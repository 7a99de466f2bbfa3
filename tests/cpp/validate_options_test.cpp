#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <tuple>

#include "core/validate/attention.hpp"
#include "expect_error.hpp"
#include "validation_fixture.hpp"

namespace tileattn::test {
namespace {

using OptionValidation = Validation;

constexpr auto kType = Error::Kind::type;

Axes strides_of(const Strided& operand) {
  return {operand.batch_stride, operand.head_stride, operand.row_stride, operand.key_stride};
}

TEST_F(OptionValidation, CausalAndWindowAreFolded) {
  const auto folded = [&](bool causal, Window window) {
    const Problem problem = check_inputs({q, k, v, {.causal = causal, .window = window}});
    return std::tuple(problem.causal, problem.lookback.value_or(-1), problem.lookahead);
  };
  EXPECT_EQ(folded(false, {}), std::tuple(false, -1, 0));
  EXPECT_EQ(folded(true, {}), std::tuple(true, -1, 0));
  EXPECT_EQ(folded(false, {.left = 3}), std::tuple(false, 3, 0));
  EXPECT_EQ(folded(false, {.right = 2}), std::tuple(true, -1, 2));
  EXPECT_EQ(folded(false, {0, 0}), std::tuple(true, 0, 0));
  EXPECT_EQ(folded(true, {3, 2}), std::tuple(true, 3, 0));
  constexpr auto kMost = std::numeric_limits<std::int64_t>::max();
  EXPECT_EQ(folded(false, {kMost, kMost}), std::tuple(true, 1LL << 60, 1LL << 60));
}

TEST_F(OptionValidation, Numbers) {
  for (const double softcap : {0.0, -30.0, 1e-13, 2e12, HUGE_VAL, std::nan("")}) {
    options = {.softcap = softcap};
    EXPECT_THAT(call(), Refuses("must be from 1e-12 to 1e+12; pass None"));
  }
  options = {.window = {.left = -1}};
  EXPECT_THAT(call(), Refuses("window's left side is -1, but it must be 0 or more; pass None"));
  options = {.q_offset = -kLargestOffset - 1};
  EXPECT_THAT(call(), Refuses("q_offset is -1073741825"));

  const Problem problem = check_inputs({q, k, v, {.softcap = 1e12, .q_offset = -kLargestOffset}});
  EXPECT_EQ(problem.softcap, 1e12);
  EXPECT_EQ(problem.q_offset, -kLargestOffset);
  EXPECT_FALSE(problem.ragged());
}

TEST_F(OptionValidation, BroadcastingKeepsTheMemoryAndItsStrides) {
  const auto broadcast = [&](Axes shape, Axes strides) {
    View bias = operand(shape);
    bias.strides = strides;
    const Problem problem = check_inputs({q, k, v, {.bias = bias}});
    EXPECT_EQ(problem.bias.data, bias.data);
    return strides_of(problem.bias);
  };
  EXPECT_EQ(broadcast({}, {}), Axes({0, 0, 0, 0}));
  EXPECT_EQ(broadcast({5}, {-2}), Axes({0, 0, 0, -2}));
  EXPECT_EQ(broadcast({3, 1}, {7, 9}), Axes({0, 0, 7, 0}));
  EXPECT_EQ(broadcast({4, 1, 5}, {1, 9, 4}), Axes({0, 1, 0, 4}));
  EXPECT_EQ(broadcast({2, 4, 3, 5}, {60, 0, 5, 1}), Axes({60, 0, 5, 1}));
}

TEST_F(OptionValidation, StridesOfTheSmallOperands) {
  options = {.alibi_slopes = operand({2, 4}),
             .sinks = operand({4}),
             .q_offset = operand({2}, DType::int64),
             .key_range = operand({2, 2}, DType::int32)};
  Problem problem = check_inputs({q, k, v, options});
  EXPECT_EQ(strides_of(problem.alibi_slopes), Axes({4, 1, 0, 0}));
  EXPECT_EQ(strides_of(problem.sinks), Axes({0, 1, 0, 0}));
  EXPECT_EQ(strides_of(problem.q_offsets), Axes({1, 0, 0, 0}));
  EXPECT_EQ(strides_of(problem.key_range), Axes({2, 0, 0, 1}));

  options = {.alibi_slopes = operand({4}), .q_offset = operand({}, DType::int32)};
  problem = check_inputs({q, k, v, options});
  EXPECT_EQ(strides_of(problem.alibi_slopes), Axes({0, 1, 0, 0}));
  EXPECT_EQ(strides_of(problem.q_offsets), Axes({0, 0, 0, 0}));
  EXPECT_TRUE(problem.ragged());
}

TEST_F(OptionValidation, OperandsAreNeverConvertedOrMoved) {
  options = {.bias = operand({5}, DType::fp16)};
  EXPECT_THAT(call(), Refuses("bias has dtype fp16, but it must be fp32 or the dtype of q", kType));
  options = {.mask = operand({5})};
  EXPECT_THAT(call(), Refuses("mask has dtype fp32, but it must be bool", kType));
  options = {.key_range = operand({2, 2})};
  EXPECT_THAT(call(), Refuses("key_range has dtype fp32, but it must be int32 or int64", kType));

  View offsets = operand({2}, DType::int64);
  offsets.data = static_cast<char*>(offsets.data) + 4;
  options = {.q_offset = offsets};
  EXPECT_THAT(call(), Refuses("must be aligned to 8 bytes"));
  offsets.data = nullptr;
  options = {.q_offset = offsets};
  EXPECT_THAT(call(), Refuses("q_offset has shape (2,), but its data is null"));

  move_to_gpu();
  options = {.sinks = operand({4})};
  EXPECT_THAT(call(), Refuses("sinks is on cpu, but q is on cuda:0"));
}

TEST_F(OptionValidation, APackedProblem) {
  pack();
  packing.max_seqlen_q = 2;
  packing.max_seqlen_k = 1000;
  options = {.alibi_slopes = operand({2, 4}), .lse = view(4, {4, 6})};
  const Inputs inputs{q, k, v, options, &packing};
  Problem problem = check_inputs(inputs);
  check_outputs(problem, inputs, out);

  const auto steps = [](const auto& rows) {
    return Axes({rows.batch_stride, rows.row_stride, rows.head_stride});
  };
  EXPECT_EQ(Axes({problem.batch, problem.seq_q, problem.seq_k}), Axes({2, 6, 10}));
  EXPECT_EQ(steps(problem.k), Axes({0, 32, 16}));
  EXPECT_EQ(steps(problem.out), Axes({0, 64, 16}));
  EXPECT_EQ(steps(problem.lse), Axes({0, 1, 6}));
  EXPECT_EQ(problem.cu_seqlens_k.dtype, DType::int64);
  EXPECT_EQ(problem.max_seqlen_q, 2);
  EXPECT_EQ(problem.max_seqlen_k, 10);
}

TEST_F(OptionValidation, WhatPackedSequencesDoNotTake) {
  pack();
  options = {.bias = operand({})};
  EXPECT_THAT(packed_call(), Refuses("bias is given, but attention_varlen takes none"));
  options = {.mask = operand({}, DType::boolean)};
  EXPECT_THAT(packed_call(), Refuses("mask is given"));
  options = {.key_range = operand({2, 2}, DType::int32)};
  EXPECT_THAT(packed_call(), Refuses("key_range is given"));
  options = {};
  packing.cu_seqlens_q = operand({1, 3}, DType::int32);
  EXPECT_THAT(packed_call(), Refuses("cu_seqlens_q has shape (1, 3), but it must be one axis"));
}

TEST_F(OptionValidation, RefusesBadDropout) {
  const View seed = operand({}, DType::int64);
  for (const double probability : {-0.1, 1.5, std::nan("")}) {
    options.dropout = {probability, seed};
    EXPECT_THAT(call(), Refuses("but it must be from 0 to 1"));
  }
  options.dropout = {0.5, operand({}, DType::int32)};
  EXPECT_THAT(call(), Refuses("dropout's seed has dtype int32, but it must be int64", kType));
  options.dropout = {0.5, operand({2}, DType::int64)};
  EXPECT_THAT(call(), Refuses("dropout's seed has shape (2,), but it must have one element"));
  options.dropout = {0.5, {}};
  EXPECT_THAT(call(), Refuses("dropout's seed is not set"));
  options.dropout = {0.5, seed};
  options.dropout->seed.device = Device::cuda();
  EXPECT_THAT(call(), Refuses("dropout's seed is on cuda:0, but q is on cpu"));
  options.dropout = {0.5, ConstView::contiguous(out.data, DType::int64, {1})};
  EXPECT_THAT(call(), Refuses("out overlaps dropout's seed"));
}

TEST_F(OptionValidation, LooksAtNoSeedWithoutDropout) {
  options.dropout = {0, ConstView::contiguous(out.data, DType::fp32, {-1})};
  const ConstView given_q = q, given_k = k, given_v = v;
  const Inputs inputs{given_q, given_k, given_v, options};
  Problem problem = check_inputs(inputs);
  check_outputs(problem, inputs, out);
  EXPECT_EQ(problem.seed, nullptr);
}

}  // namespace
}  // namespace tileattn::test
