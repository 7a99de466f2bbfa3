// Mask and score functions on one score at a time. It walks the expression and not its program, and
// shares no arithmetic with the library.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "core/function/program.hpp"
#include "reference_views.hpp"

namespace tileattn::reference {

struct Point {
  Axes index;  ///< (batch, head, query, key)
  std::int64_t position;
  double score = 0;
};

/// A float is `real`, and a boolean or an integer is `whole`. The other is 0.
struct Number {
  std::int64_t whole = 0;
  double real = 0;
};

/// Of a captured array.
struct Entry {
  std::size_t array;    ///< among Function::arrays(), which must differ in their data
  std::int64_t number;  ///< in row-major order

  friend bool operator==(const Entry&, const Entry&) = default;
};

struct Evaluation {
  const Function& function;
  Point point;
  bool is_fp32 = false;  ///< whether floats are rounded at each step, or are float64

  /// An entry that is taken to be larger by `nudge`.
  std::optional<Entry> nudged = std::nullopt;
  double nudge = 0;

  std::vector<Entry> floats_read = {};

  /// Whether no float was large, or near a pole of its operation or of that one's derivative.
  bool is_tame = true;

  Number result() { return of(function.body()->result.node()); }

 private:
  __extension__ using Wide = __int128;
  using Node = Expression::Node;

  Number of(const Node& node) {
    Number x[Axes::kMaxRank];
    const Expression* const operands = node.operands.data();
    for (std::size_t n = 0; n < node.operands.size(); ++n) x[n] = of(operands[n].node());
    Number y = apply(node, x);
    if (node.dtype == DType::int32) y.whole = static_cast<std::int32_t>(y.whole);
    if (node.dtype == DType::boolean) y.whole &= 1;
    if (is_fp32) y.real = static_cast<float>(y.real);
    is_tame = is_tame && std::abs(y.real) < 100;
    return y;
  }

  Number apply(const Node& node, const Number* x) {
    switch (node.op) {
      case Op::score:
        return {.real = point.score};
      case Op::batch:
        return {point.index[0]};
      case Op::head:
        return {point.index[1]};
      case Op::query:
        return {point.index[2]};
      case Op::key:
        return {point.index[3]};
      case Op::position:
        return {point.position};
      case Op::literal:
      case Op::divisor:
        if (node.dtype != DType::fp32) return {node.value};
        return {.real = std::bit_cast<float>(static_cast<std::int32_t>(node.value))};
      case Op::load:
        return read(*node.array, x);
      case Op::cast:
        return converted(x[0], node.dtype);
      case Op::where:
        return x[0].whole != 0 ? x[1] : x[2];
      case Op::less:
        return {x[0].whole < x[1].whole || x[0].real < x[1].real};
      case Op::less_equal:
        return {x[0].whole <= x[1].whole && x[0].real <= x[1].real};
      case Op::equal:
        return {x[0].whole == x[1].whole && x[0].real == x[1].real};
      default:
        break;
    }
    if (node.dtype != DType::fp32) {
      const int bits = node.dtype == DType::int64 ? 64 : 32;
      return {static_cast<std::int64_t>(on_integers(node.op, x[0].whole, x[1].whole, bits))};
    }
    return {.real = is_fp32 ? on_floats<float>(node.op, x[0].real, x[1].real)
                            : on_floats<double>(node.op, x[0].real, x[1].real)};
  }

  Number read(const ConstView& array, const Number* indices) {
    Axes index = array.shape;
    Entry entry{};
    for (int axis = 0; axis < index.rank(); ++axis) {
      const std::int64_t size = array.shape[axis];
      index[axis] = (std::clamp(indices[axis].whole, -size, size - 1) + size) % size;
      entry.number = entry.number * size + index[axis];
    }
    if (array.dtype == DType::int64)
      return {static_cast<const std::int64_t*>(array.data)[offset(array.strides, index)]};
    const double value = load(array, index);
    if (array.dtype == DType::int32) return {static_cast<std::int64_t>(value)};
    if (array.dtype == DType::boolean) return {value != 0};
    while (function.arrays()[entry.array].data != array.data) ++entry.array;
    if (std::ranges::count(floats_read, entry) == 0) floats_read.push_back(entry);
    return {.real = entry == nudged ? value + nudge : value};
  }

  [[nodiscard]] Number converted(Number x, DType to) const {
    if (to == DType::boolean) return {x.whole != 0 || x.real != 0};
    if (to == DType::fp32)
      return {.real = is_fp32 ? static_cast<float>(x.whole) : static_cast<double>(x.whole)};
    if (x.real == 0 || std::isnan(x.real)) return {x.whole};
    const Wide end = Wide{1} << (to == DType::int64 ? 63 : 31);
    const auto truncated = static_cast<Wide>(std::clamp(x.real, -1e30, 1e30));
    return {static_cast<std::int64_t>(std::clamp(truncated, -end, end - 1))};
  }

  /// Only the low `bits` of the result count.
  static Wide on_integers(Op op, Wide a, Wide b, int bits) {
    const Wide rest = b == 0 ? 0 : (a % b + b) % b;
    const int shift = b < 0 || b > bits ? bits : static_cast<int>(b);
    switch (op) {
      case Op::negate:
        return -a;
      case Op::abs:
        return std::max(a, -a);
      case Op::invert:
        return -1 - a;
      case Op::add:
        return a + b;
      case Op::subtract:
        return a - b;
      case Op::multiply:
        return a * b;
      case Op::floor_divide:
        return b == 0 ? 0 : (a - rest) / b;
      case Op::remainder:
        return rest;
      case Op::power:
        return b >= 0 ? wrapped_power(a, b) : a * a == 1 ? wrapped_power(a, -b) : 0;
      case Op::minimum:
        return std::min(a, b);
      case Op::maximum:
        return std::max(a, b);
      case Op::bit_and:
        return a & b;
      case Op::bit_or:
        return a | b;
      case Op::bit_xor:
        return a ^ b;
      case Op::shift_left:
        return a * (Wide{1} << shift);
      default:
        return a >> shift;
    }
  }

  static std::uint64_t wrapped_power(std::uint64_t base, std::uint64_t exponent) {
    if (exponent == 0) return 1;
    const std::uint64_t root = wrapped_power(base, exponent / 2);
    return root * root * (exponent % 2 == 0 ? 1 : base);
  }

  template <class Real>
  Real on_floats(Op op, Real a, Real b) {
    const auto off_pole = [&](Real x) {
      is_tame = is_tame && std::abs(x) > 0.05;
      return x;
    };
    switch (op) {
      case Op::negate:
        return -a;
      case Op::abs:
        return std::abs(a);
      case Op::floor:
        return std::floor(a);
      case Op::ceil:
        return std::ceil(a);
      case Op::exp:
        return std::exp(a);
      case Op::exp2:
        return std::exp2(a);
      case Op::log:
        return std::log(off_pole(a));
      case Op::log2:
        return std::log2(off_pole(a));
      case Op::sqrt:
        return std::sqrt(off_pole(a));
      case Op::tanh:
        return std::tanh(a);
      case Op::sigmoid:
        return 1 / (1 + std::exp(-a));
      case Op::erf:
        return std::erf(a);
      case Op::sin:
        return std::sin(a);
      case Op::cos:
        return std::cos(a);
      case Op::add:
        return a + b;
      case Op::subtract:
        return a - b;
      case Op::multiply:
        return a * b;
      case Op::divide:
        return a / off_pole(b);
      case Op::floor_divide:
        return b == 0 ? a / off_pole(b) : python_divmod(a, off_pole(b)).first;
      case Op::remainder:
        return python_divmod(a, off_pole(b)).second;
      case Op::power:
        is_tame = is_tame && a > 0;
        return std::pow(off_pole(a), b);
      default:
        if (std::isnan(a) || std::isnan(b)) return a + b;
        return op == Op::minimum ? std::min(a, b) : std::max(a, b);
    }
  }

  template <class Real>
  static std::pair<Real, Real> python_divmod(Real a, Real b) {
    const Real rest = std::fmod(a, b);
    const Real quotient = std::nearbyint((a - rest) / b);
    if (rest == 0 || std::signbit(rest) == std::signbit(b)) return {quotient, rest};
    return {quotient - 1, rest + b};
  }
};

/// In float64.
inline Number evaluate(const Function& function, const Point& point) {
  return Evaluation{function, point}.result();
}

/// With the bits that the CPU must give.
inline Number evaluate_in_fp32(const Function& function, const Point& point) {
  return Evaluation{function, point, /*is_fp32=*/true}.result();
}

struct Derivatives {
  double slope = 0;
  std::vector<std::pair<Entry, double>> partials;  ///< for each float that was read

  /// Whether the evaluation is tame, and the differences to either side agree.
  bool is_smooth = true;
};

/// By central differences in float64.
inline Derivatives differentiate(const Function& function, const Point& point) {
  constexpr double kStep = 0x1p-20;
  Evaluation middle{function, point};
  const double value = middle.result().real;
  Derivatives derivatives{.partials = {}, .is_smooth = middle.is_tame};
  const auto with_respect_to = [&](std::optional<Entry> entry) {
    const auto difference = [&](double step) {
      Evaluation moved{.function = function, .point = point, .nudged = entry, .nudge = step};
      if (!entry) moved.point.score += step;
      return (moved.result().real - value) / step;
    };
    const double left = difference(-kStep);
    const double right = difference(kStep);
    derivatives.is_smooth = derivatives.is_smooth && std::abs(left - right) < 1e-4;
    return (left + right) / 2;
  };
  derivatives.slope = with_respect_to(std::nullopt);
  for (const Entry& entry : middle.floats_read)
    derivatives.partials.emplace_back(entry, with_respect_to(entry));
  return derivatives;
}

}  // namespace tileattn::reference
