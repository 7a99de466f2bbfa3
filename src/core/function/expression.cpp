// Builds expressions, and promotes their operands as PyTorch does.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/describe.hpp"
#include "core/function/program.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

constexpr std::array<std::string_view, kOpCount> kOpNames{
    "score",   "batch",        "head",       "position",    "query",   "key",        "literal",
    "divisor", "load",         "cast",       "negate",      "abs",     "invert",     "floor",
    "ceil",    "exp",          "exp2",       "log",         "log2",    "sqrt",       "tanh",
    "sigmoid", "erf",          "sin",        "cos",         "add",     "subtract",   "multiply",
    "divide",  "floor_divide", "remainder",  "power",       "minimum", "maximum",    "bit_and",
    "bit_or",  "bit_xor",      "shift_left", "shift_right", "less",    "less_equal", "equal",
    "where"};

constexpr std::array kPromotions{DType::boolean, DType::int32, DType::int64, DType::fp32};

DType promoted(DType a, DType b) {
  return *std::max(std::ranges::find(kPromotions, a), std::ranges::find(kPromotions, b));
}

constexpr bool is_among(Op op, Op first, Op last) { return first <= op && op <= last; }

std::size_t operand_count(Op op) {
  return op < Op::cast ? 0 : op < Op::add ? 1 : op < Op::where ? 2 : 3;
}

/// The dtype in which an operation runs, if its operands promote to `common`.
DType working_dtype(Op op, DType common) {
  if (is_among(op, Op::exp, Op::cos) || op == Op::divide) return DType::fp32;
  if (common == DType::fp32 && (op == Op::invert || is_among(op, Op::bit_and, Op::shift_right)))
    throw Error(Error::Kind::type, concat(name_of(op), " takes booleans or integers, not floats"));
  const bool takes_booleans =
      op == Op::invert || op == Op::where || is_among(op, Op::bit_and, Op::bit_xor);
  return takes_booleans ? common : promoted(common, DType::int32);
}

Op on_booleans(Op op) {
  if (op == Op::add || op == Op::maximum) return Op::bit_or;
  return op == Op::multiply || op == Op::minimum ? Op::bit_and : op;
}

float float_of(const Expression::Node& literal) {
  return literal.dtype == DType::fp32 ? std::bit_cast<float>(static_cast<int>(literal.value))
                                      : static_cast<float>(literal.value);
}

/// Small whole powers are products, which are faster and which intervals can bound.
std::optional<Expression> as_product(const Expression& base, const Expression::Node& exponent) {
  const float power = exponent.op == Op::literal ? float_of(exponent) : 0;
  if (power == 0.5F) return sqrt(base);
  if (power == 1) return base;
  if (power != 2 && power != 3 && power != 4) return std::nullopt;
  const Expression size = abs(base);  // or the square's interval would reach below 0
  const Expression square = size * size;
  return power == 2 ? square : square * (power == 3 ? base : square);
}

}  // namespace

std::string_view name_of(Op op) { return kOpNames.at(static_cast<std::size_t>(op)); }

Expression::Expression(Node node) {
  for (const Expression& operand : node.operands)
    node.depth = std::max(node.depth, operand.node().depth + 1);
  if (node.depth > kMostInstructions)
    refuse("the function has more than ", kMostInstructions, " operations; use a captured table");
  node_ = std::make_shared<const Node>(std::move(node));
}

Expression::Expression(bool value)
    : Expression(Node{.op = Op::literal, .dtype = DType::boolean, .value = Bits{value}}) {}

Expression::Expression(std::int64_t value)
    : Expression(Node{.op = Op::literal,
                      .dtype = std::in_range<int>(value) ? DType::int32 : DType::int64,
                      .value = value}) {}

Expression::Expression(double value)
    : Expression(Node{.op = Op::literal,
                      .dtype = DType::fp32,
                      .value = std::bit_cast<int>(static_cast<float>(value))}) {}

DType Expression::dtype() const { return node_->dtype; }

Expression Expression::to(DType dtype) const {
  if (std::ranges::count(kPromotions, dtype) == 0) {
    throw Error(Error::Kind::type,
                concat("an expression is a bool, int32, int64 or fp32, but not ", dtype));
  }
  if (dtype == node_->dtype) return *this;
  if (node_->op != Op::literal || promoted(dtype, node_->dtype) != dtype)
    return Expression(Node{Op::cast, dtype, {*this}});
  if (dtype == DType::fp32) return float_of(*node_);
  return Expression(Node{.op = Op::literal, .dtype = dtype, .value = node_->value});
}

// No cast has a derivative.
Expression Expression::detach() const {
  return dtype() == DType::fp32 ? Expression(Node{Op::cast, DType::fp32, {*this}}) : *this;
}

Expression Expression::apply(Op op, std::span<const Expression> operands) {
  if (op > Op::where || is_among(op, Op::literal, Op::cast) || operands.size() != operand_count(op))
    refuse("there is no operation ", static_cast<int>(op), " of ", operands.size(), " operands");
  if (operands.empty()) return Expression(Node{op, op == Op::score ? DType::fp32 : DType::int32});

  Node node{op, DType::boolean};
  if (op == Op::where) {
    node.operands.push_back(operands[0].to(DType::boolean));
    operands = operands.subspan(1);
  }
  for (const Expression& operand : operands) node.dtype = promoted(node.dtype, operand.dtype());
  if ((op == Op::floor || op == Op::ceil) && node.dtype != DType::fp32) return operands[0];
  if (node.dtype == DType::boolean) node.op = on_booleans(op);
  node.dtype = working_dtype(node.op, node.dtype);
  for (const Expression& operand : operands) node.operands.push_back(operand.to(node.dtype));

  const Node& last = node.operands.back().node();
  if (op == Op::power) {
    if (const auto product = as_product(node.operands[0], last)) return *product;
  }
  if ((op == Op::floor_divide || op == Op::remainder) && last.op == Op::literal) {
    if (last.value == 0) refuse("the function divides by the number 0");
    if (last.dtype == DType::int32 && last.value > 0)
      node.operands[1] = Expression(Node{Op::divisor, DType::int32, {}, last.value});
  }
  if (is_among(op, Op::less, Op::equal)) node.dtype = DType::boolean;
  return Expression(std::move(node));
}

Expression Captured::at(std::span<const Expression> indices) const {
  if (std::cmp_not_equal(indices.size(), view_->shape.rank())) {
    refuse("a captured array of shape ", view_->shape, " is given ", indices.size(),
           " indices, but it needs one for each axis");
  }
  if (view_->dtype == DType::e4m3)
    throw Error(Error::Kind::type, "a captured array has dtype e4m3; convert it to a wider float");
  for (const Expression& index : indices) {
    if (index.dtype() == DType::int32 || index.dtype() == DType::int64) continue;
    throw Error(Error::Kind::type, concat("an index of a captured array has dtype ", index.dtype(),
                                          ", but it must be an integer"));
  }
  const bool is_half = view_->dtype == DType::fp16 || view_->dtype == DType::bf16;
  return Expression(Expression::Node{.op = Op::load,
                                     .dtype = is_half ? DType::fp32 : view_->dtype,
                                     .operands = {indices.begin(), indices.end()},
                                     .array = view_});
}

}  // namespace tileattn
