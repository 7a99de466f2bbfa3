// Seeded random expressions, over every operation and dtype. Only the raw output of the generator
// is used, and in a fixed order, so that a seed means the same with every compiler.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "reference_views.hpp"
#include "tileattn/function.hpp"

namespace tileattn::test {

struct ExpressionKinds {
  bool reads_score = false;

  /// Numbers that overflow, infinities and NaN.
  bool has_extremes = true;

  /// Operations whose last bits depend on the maths library, such as exp and a power of floats.
  bool has_inexact_ops = true;

  /// Gives the view that expressions capture in place of one of host memory, such as a GPU's copy.
  /// It is called with the view and all the bytes that the view spans. The same seed without it
  /// gives the same expressions on the host, for a reference.
  std::function<ConstView(const ConstView&, std::span<const std::byte>)> place = nullptr;
};

/// It owns the arrays that its expressions capture.
class RandomExpressions {
 public:
  static constexpr std::array kDTypes{DType::boolean, DType::int32, DType::int64, DType::fp32};

  explicit RandomExpressions(unsigned seed, ExpressionKinds kinds = {})
      : random_(seed), kinds_(std::move(kinds)) {}

  /// With up to `depth` levels of operations, not counting casts.
  Expression draw(DType dtype, int depth) {
    if (!drawn_.empty() && one_in(8)) {
      const Drawn& shared = drawn_[below(std::ssize(drawn_))];
      if (shared.depth <= depth) return shared.expression.to(dtype);
    }
    const Expression expression = depth == 0  ? leaf(dtype)
                                  : one_in(5) ? load(dtype, depth - 1)
                                              : operation(dtype, depth - 1);
    drawn_.push_back({expression, depth});
    return expression.to(dtype);
  }

  /// From 0 up to `limit`.
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_() % limit); }

  /// Mostly within ±3.
  float real() {
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    constexpr std::array kExtremes{0.0F,   -0.0F,     1e-40F,     3e38F,
                                   -3e38F, 0x1p31F,   -1e10F,     0x1p63F,
                                   100.0F, kInfinity, -kInfinity, float{reference::kNaN}};
    if (kinds_.has_extremes && one_in(10)) return pick(kExtremes);
    if (one_in(4)) return static_cast<float>(below(17) - 8) / 2;
    return static_cast<float>(below(6001) - 3000) / 1000;
  }

 private:
  struct Drawn {
    Expression expression;
    int depth;
  };

  struct Array {
    DType dtype;
    int rank;
    Captured captured;
  };

  bool one_in(int count) { return below(count) == 0; }

  template <class T, std::size_t kSize>
  T pick(const std::array<T, kSize>& choices) {
    return choices[below(kSize)];
  }

  template <class T>
  T whole() {
    constexpr T kMost = std::numeric_limits<T>::max();
    constexpr std::array<T, 9> kExtremes{kMost, -kMost, -kMost - 1, kMost / 2, 46341,
                                         31,    32,     63,         64};
    if (kinds_.has_extremes && one_in(8)) return pick(kExtremes);
    return static_cast<T>(one_in(4) ? below(300) - 100 : below(12) - 3);
  }

  Expression leaf(DType dtype) {
    if (dtype == DType::fp32 && kinds_.reads_score && !one_in(3))
      return Expression::apply(Op::score);
    if (one_in(dtype == DType::fp32 ? 4 : 2)) {
      return Expression::apply(pick(std::array{Op::batch, Op::head, Op::position, Op::position,
                                               Op::query, Op::key, Op::key, Op::key}));
    }
    if (dtype == DType::boolean) return one_in(2);
    if (dtype == DType::fp32) return real();
    return dtype == DType::int32 ? whole<std::int32_t>() : whole<std::int64_t>();
  }

  Expression load(DType dtype, int depth) {
    if (dtype == DType::fp32) dtype = pick(std::array{DType::fp32, DType::fp16, DType::bf16});
    const bool reuses = !arrays_.empty() && arrays_.back().dtype == dtype && one_in(2);
    const Array array = reuses ? arrays_.back() : arrays_.emplace_back(new_array(dtype));
    std::vector<Expression> indices;
    for (int axis = 0; axis < array.rank; ++axis) {
      const DType index = one_in(3) ? DType::int64 : DType::int32;
      indices.push_back(draw(index, one_in(array.rank + 1) ? depth : 0));
    }
    return array.captured.at(indices);
  }

  /// Its axes may be broadcast or reversed.
  Array new_array(DType dtype) {
    const int rank = pick(std::array{0, 1, 1, 1, 2, 2, 3, 4});
    std::vector<std::int64_t> sizes(rank);
    std::int64_t count = 1;
    for (std::int64_t& size : sizes) count *= size = 1 + below(rank == 1 ? 150 : 24 / (rank * 2));
    const int bytes = reference::bytes_of(dtype);
    std::vector<std::byte>& memory = memory_.emplace_back(count * bytes);
    const View flat = View::contiguous(memory.data(), dtype, {count});
    for (std::int64_t i = 0; i < count; ++i) {
      if (dtype == DType::int64) {
        static_cast<std::int64_t*>(flat.data)[i] = whole<std::int64_t>();
      } else if (dtype == DType::int32) {
        reference::store(flat, {i}, whole<std::int32_t>());
      } else {
        reference::store(flat, {i}, dtype == DType::boolean ? 100.0F * below(3) : real());
      }
    }

    ConstView view = ConstView::contiguous(memory.data(), dtype, Axes(sizes));
    for (int axis = 0; axis < rank; ++axis) {
      if (!one_in(4)) continue;
      const std::int64_t to_last = (sizes[axis] - 1) * view.strides[axis] * bytes;
      view.data = static_cast<const std::byte*>(view.data) + to_last;
      view.strides[axis] *= one_in(3) ? 0 : -1;
    }
    return {dtype, rank, Captured(kinds_.place ? kinds_.place(view, memory) : view)};
  }

  Op op_giving(DType dtype) {
    using enum Op;
    if (one_in(8)) return one_in(2) ? where : cast;
    if (dtype == DType::boolean) {
      return one_in(2) ? pick(std::array{less, less_equal, equal})
                       : pick(std::array{invert, bit_and, bit_or, bit_xor, add, minimum});
    }
    if (!one_in(3)) {
      return pick(std::array{negate, abs, add, add, subtract, multiply, multiply, floor_divide,
                             remainder, minimum, maximum});
    }
    if (dtype != DType::fp32)
      return pick(std::array{invert, power, bit_and, bit_or, bit_xor, shift_left, shift_right});
    if (!kinds_.has_inexact_ops || one_in(4)) return pick(std::array{floor, ceil, sqrt, divide});
    return pick(std::array{exp, exp2, log, log2, tanh, sigmoid, erf, sin, cos, power});
  }

  Expression operation(DType dtype, int depth) {
    const Op op = op_giving(dtype);
    if (op == Op::cast) return draw(pick(kDTypes), depth);
    if (op >= Op::less && op <= Op::equal) dtype = kDTypes[1 + below(3)];
    std::vector<Expression> operands;
    if (op == Op::where) operands.push_back(draw(DType::boolean, depth));
    operands.push_back(draw(dtype, depth));
    if (op >= Op::add) {
      // Now and then one that must be promoted.
      const DType other = dtype != DType::boolean && one_in(6) ? DType::int32 : dtype;
      operands.push_back(op == Op::floor_divide || op == Op::remainder
                             ? divisor(other, depth)
                             : draw(other, static_cast<int>(below(depth + 1))));
    }
    return Expression::apply(op, operands);
  }

  /// Never the literal 0, which is refused. Any other may be 0 when it runs.
  Expression divisor(DType dtype, int depth) {
    if (one_in(2)) return draw(dtype, depth) + 0;
    if (dtype == DType::fp32 && one_in(2)) return pick(std::array{0.3, 2.5, -1.7});
    const int number = whole<std::int32_t>();
    return number == 0 ? 16 : number;
  }

  std::mt19937 random_;
  ExpressionKinds kinds_;
  std::deque<std::vector<std::byte>> memory_;
  std::vector<Array> arrays_;
  std::vector<Drawn> drawn_;
};

}  // namespace tileattn::test
