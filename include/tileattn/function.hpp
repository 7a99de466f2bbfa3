// Mask and score functions: expressions over a score and its indices, which are compiled into the
// kernels.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "tileattn/view.hpp"

namespace tileattn {

/// Each means what it does in PyTorch. Integers wrap round, and dividing one by 0 gives 0.
enum class Op : std::uint8_t {
  // Without operands. The last three are made by constructors.
  score,
  batch,
  head,
  position,  ///< of the query: its index plus q_offset
  query,     ///< that index
  key,
  literal,
  divisor,
  load,
  // With one.
  cast,
  negate,
  abs,
  invert,
  floor,
  ceil,
  exp,
  exp2,
  log,
  log2,
  sqrt,
  tanh,
  sigmoid,
  erf,
  sin,
  cos,
  // With two.
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  remainder,
  power,
  minimum,
  maximum,
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  less,
  less_equal,
  equal,
  // With three.
  where,
};

/// A boolean, an int32, an int64 or an fp32 for each score. Operands are promoted in that order.
/// The indices are int32, and so is a number that fits.
class Expression {
 public:
  struct Node;

  Expression(bool value);
  Expression(std::int64_t value);
  Expression(double value);
  Expression(std::integral auto value) : Expression(static_cast<std::int64_t>(value)) {}

  /// Throws if the operation does not take so many operands, or not their dtypes.
  static Expression apply(Op op, std::span<const Expression> operands = {});

  [[nodiscard]] DType dtype() const;

  /// To one of the four dtypes. A float is truncated, and saturates.
  [[nodiscard]] Expression to(DType dtype) const;

  /// The same value, with a derivative of 0.
  [[nodiscard]] Expression detach() const;

  [[nodiscard]] const Node& node() const { return *node_; }

 private:
  friend class Captured;
  explicit Expression(Node node);

  std::shared_ptr<const Node> node_;
};

/// An array that a function reads when the call runs. It is on the device of q, and has any dtype
/// but e4m3. A negative index counts from the end, and one out of range is clamped.
class Captured {
 public:
  explicit Captured(const ConstView& view) : view_(std::make_shared<ConstView>(view)) {}

  /// With an integer index for each axis.
  [[nodiscard]] Expression at(std::span<const Expression> indices) const;
  template <class... Indices>
  Expression operator()(const Indices&... indices) const {
    return at(std::array<Expression, sizeof...(Indices)>{Expression(indices)...});
  }

 private:
  std::shared_ptr<const ConstView> view_;
};

namespace detail {
template <class... Operands>
Expression apply(Op op, const Operands&... operands) {
  return Expression::apply(op, std::array<Expression, sizeof...(Operands)>{operands...});
}
}  // namespace detail

#define TILEATTN_UNARY(name, op) \
  inline Expression name(const Expression& x) { return detail::apply(Op::op, x); }
#define TILEATTN_BINARY(name, op)                                    \
  inline Expression name(const Expression& a, const Expression& b) { \
    return detail::apply(Op::op, a, b);                              \
  }
TILEATTN_UNARY(operator-, negate)
TILEATTN_UNARY(operator~, invert)
TILEATTN_UNARY(abs, abs)
TILEATTN_UNARY(floor, floor)
TILEATTN_UNARY(ceil, ceil)
TILEATTN_UNARY(exp, exp)
TILEATTN_UNARY(exp2, exp2)
TILEATTN_UNARY(log, log)
TILEATTN_UNARY(log2, log2)
TILEATTN_UNARY(sqrt, sqrt)
TILEATTN_UNARY(tanh, tanh)
TILEATTN_UNARY(sigmoid, sigmoid)
TILEATTN_UNARY(erf, erf)
TILEATTN_UNARY(sin, sin)
TILEATTN_UNARY(cos, cos)
TILEATTN_BINARY(operator+, add)
TILEATTN_BINARY(operator-, subtract)
TILEATTN_BINARY(operator*, multiply)
TILEATTN_BINARY(operator/, divide)     // always gives a float
TILEATTN_BINARY(operator%, remainder)  // has the divisor's sign
TILEATTN_BINARY(floor_divide, floor_divide)
TILEATTN_BINARY(pow, power)
TILEATTN_BINARY(minimum, minimum)
TILEATTN_BINARY(maximum, maximum)
TILEATTN_BINARY(operator&, bit_and)
TILEATTN_BINARY(operator|, bit_or)
TILEATTN_BINARY(operator^, bit_xor)
TILEATTN_BINARY(operator<<, shift_left)
TILEATTN_BINARY(operator>>, shift_right)
TILEATTN_BINARY(operator<, less)
TILEATTN_BINARY(operator<=, less_equal)
TILEATTN_BINARY(operator==, equal)
#undef TILEATTN_UNARY
#undef TILEATTN_BINARY

inline Expression operator!=(const Expression& a, const Expression& b) { return ~(a == b); }
inline Expression operator>(const Expression& a, const Expression& b) { return b < a; }
inline Expression operator>=(const Expression& a, const Expression& b) { return b <= a; }
inline Expression where(const Expression& condition, const Expression& a, const Expression& b) {
  return detail::apply(Op::where, condition, a, b);
}
inline Expression clamp(const Expression& x, const Expression& least, const Expression& most) {
  return minimum(maximum(x, least), most);
}

/// A mask_mod or a score_mod. Its numbers and arrays are launch arguments, so functions that differ
/// only in those share their kernels. It is cheap to copy, and does not own its arrays.
class Function {
 public:
  struct Body;

  /// No function.
  Function() = default;

  /// Throws if it is too large for a kernel.
  explicit Function(const Expression& result);

  /// Calls mask_mod(b, h, p, j) or score_mod(score, b, h, p, j), once.
  template <std::invocable<Expression, Expression, Expression, Expression> F>
  Function(F&& mask_mod) : Function(called(mask_mod)) {}
  template <std::invocable<Expression, Expression, Expression, Expression, Expression> F>
  Function(F&& score_mod) : Function(called(score_mod, Expression::apply(Op::score))) {}

  explicit operator bool() const { return body_ != nullptr; }

  /// Those that it reads, in the order of their first use.
  [[nodiscard]] std::span<const ConstView> arrays() const;

  [[nodiscard]] const Body* body() const { return body_.get(); }

 private:
  static Expression called(auto& f, const auto&... score) {
    return f(score..., Expression::apply(Op::batch), Expression::apply(Op::head),
             Expression::apply(Op::position), Expression::apply(Op::key));
  }

  std::shared_ptr<const Body> body_;
};

struct BlockSize {
  std::int64_t queries = 128;
  std::int64_t keys = 128;
};

/// A mask by blocks, which count from each sequence's first query and key. Its views are boolean,
/// (batch or 1, heads or 1, query blocks, key blocks), and must cover the call's sequences.
class BlockMask {
 public:
  /// Keeps the blocks that `keep` names, whole.
  BlockMask(const ConstView& keep, BlockSize size);

  /// Of the blocks that `keep` names, those that are not `full` are masked by `mask_mod`.
  BlockMask(const ConstView& keep, const ConstView& full, BlockSize size, const Function& mask_mod);

  [[nodiscard]] const ConstView& keep() const { return keep_; }
  [[nodiscard]] BlockSize size() const { return size_; }

  /// The same mask as a mask_mod.
  [[nodiscard]] const Function& function() const { return function_; }

 private:
  ConstView keep_;
  BlockSize size_;
  Function function_;
};

struct ClassifyOptions {
  std::int64_t seq_q = 0;
  std::int64_t seq_k = 0;
  std::optional<std::int64_t> q_offset = std::nullopt;  ///< the default is seq_k - seq_q
  void* stream = nullptr;
};

/// Works out a BlockMask of the default BlockSize: whether `mask_mod` keeps any score of each
/// block, and whether it keeps all that exist. Both views are contiguous.
void classify_blocks(const Function& mask_mod, const View& keep, const View& full,
                     const ClassifyOptions& options);

}  // namespace tileattn
