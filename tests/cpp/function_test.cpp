// Building mask and score functions, and the checks of calls that take them.

#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/function/program.hpp"
#include "expect_error.hpp"
#include "reference_function.hpp"
#include "tileattn/backward.hpp"
#include "validation_fixture.hpp"

namespace tileattn::test {
namespace {

Expression key_index() { return Expression::apply(Op::key); }
Expression score_value() { return Expression::apply(Op::score); }

ConstView unread_array(DType dtype, const Axes& shape) {
  static const std::int64_t kMemory = 0;
  return ConstView::contiguous(&kMemory, dtype, shape);
}

TEST(Expression, PromotesAsPyTorchDoes) {
  const Expression j = key_index();
  const Expression flag = j < 3;
  const Expression large = std::int64_t{1} << 40;
  EXPECT_EQ((flag + flag).dtype(), DType::boolean);
  EXPECT_EQ((flag + 1).dtype(), DType::int32);
  EXPECT_EQ((j + large).dtype(), DType::int64);
  EXPECT_EQ((large * 0.5).dtype(), DType::fp32);
  EXPECT_EQ((j / j).dtype(), DType::fp32);
  EXPECT_EQ(exp(flag).dtype(), DType::fp32);
  EXPECT_EQ(floor(j).dtype(), DType::int32);
  EXPECT_EQ(pow(j, 2).dtype(), DType::int32);
  EXPECT_EQ(pow(j, 2.0).dtype(), DType::fp32);
  EXPECT_EQ(where(j, flag, large).dtype(), DType::int64);
  EXPECT_EQ(Captured(unread_array(DType::bf16, {1}))(j).dtype(), DType::fp32);
}

TEST(Expression, KeepsItsValueWhenItIsRewritten) {
  const auto at_key_2 = [](const Expression& expression) {
    return reference::evaluate(Function(expression.to(DType::fp32)), {{0, 0, 0, 2}, 0}).real;
  };
  const Expression x = key_index() - 5;
  for (const int power : {1, 2, 3, 4}) EXPECT_EQ(at_key_2(pow(x, power)), std::pow(-3, power));
  EXPECT_EQ(at_key_2(pow(x + 12, 0.5)), 3);
  EXPECT_EQ(at_key_2(floor_divide(x, 2)), -2);
  EXPECT_EQ(at_key_2(x % 2), 1);
  EXPECT_EQ(at_key_2(Expression(-2.7).to(DType::int32)), -2);
  EXPECT_EQ(at_key_2((x < 0) + (x != 0)), 1);
  EXPECT_EQ(at_key_2((x >= 0) * (x > -4)), 0);
  EXPECT_EQ(at_key_2(clamp(x, -1, 1)), -1);
}

TEST(Expression, RefusesWhatHasNoMeaning) {
  constexpr auto kType = Error::Kind::type;
  const Expression j = key_index();
  const Captured table(unread_array(DType::fp32, {2, 3}));
  EXPECT_THAT([&] { return j & 0.5; }, Refuses("bit_and takes booleans or integers", kType));
  EXPECT_THAT([&] { return ~score_value(); }, Refuses("invert takes", kType));
  EXPECT_THAT([&] { return j.to(DType::bf16); }, Refuses("but not bf16", kType));
  EXPECT_THAT([&] { return j % 0; }, Refuses("divides by the number 0"));
  EXPECT_THAT([&] { return table(j); }, Refuses("shape (2, 3) is given 1 indices"));
  EXPECT_THAT([&] { return table(j, j / 2); }, Refuses("has dtype fp32, but it must be", kType));
  EXPECT_THAT([&] { return Captured(unread_array(DType::e4m3, {}))(); }, Refuses("e4m3", kType));
  for (const Op op : {Op::add, Op::literal, Op::load, Op{200}})
    EXPECT_THAT([&] { return Expression::apply(op); }, Refuses("there is no operation"));
}

TEST(Function, SharesItsProgramWithThoseOfOtherNumbersAndArrays) {
  const auto program_of = [](double number, int divisor, const ConstView& table) {
    return Function(number * Captured(table)(key_index() % divisor)).body()->program;
  };
  const Program* const program = program_of(2, 2, unread_array(DType::fp32, {4}));
  EXPECT_EQ(program_of(0.5, 7, unread_array(DType::fp32, {9})), program);
  EXPECT_NE(program_of(2, 2, unread_array(DType::bf16, {4})), program);
}

TEST(Function, HasOneInstructionForEachSharedNode) {
  Expression doubled = score_value();
  for (int n = 0; n < 200; ++n) doubled = doubled * doubled;  // as a tree, 2^200 nodes
  const Program& program = *Function(doubled).body()->program;
  EXPECT_EQ(program.result, 200);
  EXPECT_LT(program.code.size(), 700);
}

TEST(Function, IsRefusedIfHuge) {
  const auto deep = [] {
    for (Expression sum = key_index();;) sum = -sum;
  };
  EXPECT_THAT(deep, Refuses("more than 1024 operations"));

  Expression left = key_index();
  Expression right = score_value();
  for (int n = 0; n < 600; ++n) left = ~left, right = sin(right);
  EXPECT_THAT([&] { return Function(left + right); }, Refuses("more than 1024 operations"));

  Expression numbers = key_index();
  for (int n = 0; n <= kMostWords; ++n) numbers = numbers + n;
  EXPECT_THAT([&] { return Function(numbers); }, Refuses("take 1028 bytes of launch arguments"));
}

TEST(BlockMask, RefusesBadBlocks) {
  const ConstView keep = unread_array(DType::boolean, {1, 1, 2, 2});
  const ConstView other = unread_array(DType::boolean, {1, 1, 2, 3});
  EXPECT_THAT([&] { BlockMask(unread_array(DType::boolean, {2, 2}), {}); }, Refuses("keep"));
  EXPECT_THAT([&] { BlockMask(unread_array(DType::int32, keep.shape), {}); },
              Refuses("keep has dtype int32", Error::Kind::type));
  EXPECT_THAT([&] { BlockMask(keep, {0, 64}); }, Refuses("block_size is (0, 64)"));
  EXPECT_THAT([&] { BlockMask(keep, other, {}, Function(key_index() < 1)); },
              Refuses("full has shape"));
}

using FunctionValidation = Validation;

TEST_F(FunctionValidation, RefusesAFunctionOfTheWrongKind) {
  options.score_mod = Function(key_index() < 1);
  EXPECT_THAT(call(), Refuses("score_mod gives bool", Error::Kind::type));
  options.score_mod = {};
  options.mask_mod = Function(key_index());
  EXPECT_THAT(call(), Refuses("mask_mod gives int32", Error::Kind::type));
  options.mask_mod = Function(score_value() < 1);
  EXPECT_THAT(call(), Refuses("mask_mod reads the score"));
}

TEST_F(FunctionValidation, RefusesOptionsThatExcludeEachOther) {
  options.mask_mod = Function(key_index() < 1);
  options.block_mask.emplace(operand({1, 1, 1, 1}, DType::boolean), BlockSize{});
  EXPECT_THAT(call(), Refuses("block_mask is given beside mask_mod"));
  options.block_mask.reset();
  options.key_indices = operand({2, 3, 1}, DType::int32);
  EXPECT_THAT(call(), Refuses("key_indices is given, but it takes no"));
}

TEST_F(FunctionValidation, RefusesABlockMaskThatDoesNotCoverTheCall) {
  for (const Axes& shape :
       {Axes{3, 1, 2, 3}, Axes{1, 2, 2, 3}, Axes{2, 4, 1, 3}, Axes{1, 1, 2, 2}}) {
    options.block_mask.emplace(operand(shape, DType::boolean), BlockSize{2, 2});
    EXPECT_THAT(call(), Refuses("key blocks) = (2, 4, 2, 3)"));
  }
}

TEST_F(FunctionValidation, RefusesIndicesBeyondInt32) {
  options.mask_mod = Function(key_index() < 1);
  for (View* keys : {&k, &v}) keys->shape[1] = std::int64_t{1} << 31, keys->strides[1] = 0;
  EXPECT_THAT(call(), Refuses("each must be at most 2^30"));
}

TEST_F(FunctionValidation, RefusesBadCapturedArrays) {
  const auto capturing = [&](const ConstView& array) {
    options.score_mod = Function(score_value() + Captured(array)(key_index()));
    return call();
  };
  const View good = operand({2});
  EXPECT_THAT(capturing(operand({0})), Refuses("score_mod reads an empty array"));
  EXPECT_THAT(capturing({nullptr, DType::fp32, {2}, {1}}),
              Refuses("an array that score_mod captures"));
  EXPECT_THAT(capturing({good.data, DType::fp32, {2}, {1}, Device::cuda()}), Refuses("cuda:0"));
  EXPECT_THAT(capturing({static_cast<char*>(good.data) + 1, DType::fp32, {2}, {1}}),
              Refuses("align"));
  EXPECT_THAT(capturing({good.data, DType::fp32, {2}, {1 << 29}}), Refuses("must be below 2^31"));
  EXPECT_THAT(capturing({out.data, DType::fp32, {2}, {1}}),
              Refuses("an array that score_mod captures"));
}

TEST_F(FunctionValidation, RefusesBadGradientsOfCapturedArrays) {
  std::vector<float> memory(4 * 512);
  const auto at = [&](int slot, const Axes& shape, DType dtype = DType::fp32) {
    return View::contiguous(&memory[slot * 512], dtype, shape);
  };
  const Expression j = key_index();
  const View table = operand({2});
  options.score_mod = Function(Captured(table)(j) * Captured(table)(j + 1) +
                               Captured(operand({2}, DType::int32))(j));
  BackwardTensors tensors{.q = q,
                          .k = k,
                          .v = v,
                          .out = out,
                          .lse = view(4, {2, 4, 3}),
                          .d_out = out,
                          .d_q = at(0, q.shape),
                          .d_k = at(1, k.shape),
                          .d_v = at(2, v.shape)};
  const auto wanting = [&](const std::vector<std::optional<View>>& gradients) {
    return [&, gradients] {
      tensors.d_captured = gradients;
      attention_backward(tensors, options);
    };
  };
  const View good = at(3, {2});
  EXPECT_THAT(wanting({good}), Refuses("d_captured has 1 entries, but score_mod captures 3"));
  EXPECT_THAT(wanting({{}, {}, good}), Refuses("that array has dtype int32", Error::Kind::type));
  EXPECT_THAT(wanting({at(3, {3}), {}, {}}), Refuses("d_captured[0] has shape (3,)"));
  EXPECT_THAT(wanting({at(3, {2}, DType::bf16), {}, {}}), Refuses("dtype bf16", Error::Kind::type));
  EXPECT_THAT(wanting({View{good.data, DType::fp32, {2}, {2}}, {}, {}}), Refuses("contiguous"));
  EXPECT_THAT(wanting({good, good, {}}), Refuses("another of d_captured"));
  EXPECT_THAT(wanting({at(0, {2}), {}, {}}), Refuses("d_q"));
  EXPECT_THAT(wanting({table, {}, {}}), Refuses("an array that score_mod captures"));
}

TEST_F(FunctionValidation, RefusesBadCallsOfClassifyBlocks) {
  const Function mask_mod(key_index() < 1);
  const View keep = operand({1, 1, 1, 2}, DType::boolean);
  const View full = View::contiguous(out.data, DType::boolean, keep.shape);
  const auto classifying = [&](const Function& function, const View& second,
                               ClassifyOptions sizes) {
    return [=] { classify_blocks(function, keep, second, sizes); };
  };
  EXPECT_THAT(classifying({}, full, {1, 129}), Refuses("mask_mod is not given"));
  EXPECT_THAT(classifying(mask_mod, full, {-1, 129}), Refuses("seq_q is -1"));
  EXPECT_THAT(classifying(mask_mod, full, {INT64_MIN, 129}), Refuses("must be from 0 to 2^30"));
  EXPECT_THAT(classifying(mask_mod, full, {1, 129, INT64_MAX}), Refuses("q_offset is"));
  EXPECT_THAT(classifying(mask_mod, full, {1, 128}), Refuses("keep has shape (1, 1, 1, 2)"));
  EXPECT_THAT(classifying(mask_mod, keep, {1, 129}), Refuses("full"));
  EXPECT_THAT(classifying(mask_mod, {out.data, DType::boolean, keep.shape, {0, 0, 0, 2}}, {1, 129}),
              Refuses("contiguous"));
  EXPECT_THAT(classifying(Function(Captured(full)(0, 0, 0, 0)), full, {1, 129}),
              Refuses("an array that mask_mod captures"));
  EXPECT_THAT(classifying(Function(key_index()), full, {1, 129}),
              Refuses("mask_mod gives int32", Error::Kind::type));
}

}  // namespace
}  // namespace tileattn::test
