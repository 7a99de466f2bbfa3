// Differentiates a score function in reverse mode, with PyTorch's choices at kinks and ties.
#include <algorithm>
#include <numbers>

#include "core/function/program.hpp"

namespace tileattn {
namespace {

constexpr int kNone = Instruction::kNone;

class Differentiation {
 public:
  explicit Differentiation(Program& program)
      : code_(program.code), adjoints_(code_.size(), kNone), varies_(code_.size()) {
    for (std::size_t index = 0; index < varies_.size(); ++index) {
      const Instruction& instruction = code_[index];
      varies_[index] =
          instruction.dtype == DType::fp32 &&
          (instruction.op == Op::score || instruction.op == Op::load ||
           std::ranges::any_of(instruction.inputs(), [&](int x) { return bool{varies_[x]}; }));
    }
    adjoints_[program.result] = one_;
    program.slope = number(0);
    for (int index = program.result; index >= 0; --index) {
      const int adjoint = adjoints_[index];
      if (adjoint == kNone) continue;
      if (code_[index].op == Op::score) program.slope = adjoint == one_ ? kNone : adjoint;
      if (code_[index].op == Op::load) program.partials.push_back({index, adjoint});
      pass_back(index, adjoint);
    }
  }

 private:
  /// Adds to the adjoints of the operands of instruction y, whose own is g.
  void pass_back(int y, int g) {
    using enum Op;
    const Op op = code_[y].op;
    const auto [a, b, c, unused] = code_[y].operands;
    for (int n = 0; n < 3; ++n) {
      const int x = code_[y].operands[n];
      if (x == kNone || !varies_[x]) continue;
      int term = kNone;
      if (op == where) {
        term = n == 1 ? emit(where, a, g, number(0)) : emit(where, a, number(0), g);
      } else if (const int slope = b == kNone ? unary(op, y, a) : binary(op, y, a, b, n == 0);
                 slope != kNone) {
        term = times(g, slope);
      }
      if (term != kNone)
        adjoints_[x] = adjoints_[x] == kNone ? term : emit(add, adjoints_[x], term);
    }
  }

  /// The derivative of y = op(x), or kNone for 0.
  int unary(Op op, int y, int x) {
    using enum Op;
    using std::numbers::inv_sqrtpi_v, std::numbers::ln2_v, std::numbers::log2e_v;
    switch (op) {
      case negate:
        return number(-1);
      case abs:
        return by_order(x, number(0), -1, 0, 1);
      case exp:
        return y;
      case exp2:
        return times(y, number(ln2_v<float>));
      case log:
        return emit(divide, one_, x);
      case log2:
        return emit(divide, number(log2e_v<float>), x);
      case sqrt:
        return emit(divide, number(0.5F), y);
      case tanh:
        return emit(subtract, one_, times(y, y));
      case sigmoid:
        return times(y, emit(subtract, one_, y));
      case erf:
        return times(number(2 * inv_sqrtpi_v<float>), emit(exp, emit(negate, times(x, x))));
      case sin:
        return emit(cos, x);
      case cos:
        return emit(negate, emit(sin, x));
      default:
        return kNone;
    }
  }

  /// That of y = op(a, b), with respect to either.
  int binary(Op op, int y, int a, int b, bool of_a) {
    using enum Op;
    switch (op) {
      case add:
        return one_;
      case subtract:
        return of_a ? one_ : number(-1);
      case multiply:
        return of_a ? b : a;
      case divide:
        return of_a ? emit(divide, one_, b) : emit(negate, emit(divide, y, b));
      case remainder:
        return of_a ? one_ : emit(negate, emit(floor_divide, a, b));
      case power:
        return of_a ? unless_zero(b, times(b, emit(power, a, emit(subtract, b, one_))))
                    : unless_zero(a, times(y, emit(log, a)));
      case minimum:
        return of_a ? by_order(a, b, 1, 0.5F, 0) : by_order(a, b, 0, 0.5F, 1);
      case maximum:
        return of_a ? by_order(a, b, 0, 0.5F, 1) : by_order(a, b, 1, 0.5F, 0);
      default:
        return kNone;
    }
  }

  int by_order(int a, int b, float if_less, float if_equal, float if_greater) {
    const int otherwise =
        emit(Op::where, emit(Op::less, b, a), number(if_greater), number(if_equal));
    return emit(Op::where, emit(Op::less, a, b), number(if_less), otherwise);
  }

  int unless_zero(int x, int value) {
    return emit(Op::where, emit(Op::equal, x, number(0)), number(0), value);
  }

  int times(int a, int b) { return a == one_ ? b : b == one_ ? a : emit(Op::multiply, a, b); }

  int number(float value) {
    return emit({.op = Op::literal, .dtype = DType::fp32, .constant = value});
  }

  int emit(Op op, int a, int b = kNone, int c = kNone) {
    const bool compares = op == Op::less || op == Op::equal;
    return emit({op, compares ? DType::boolean : DType::fp32, {a, b, c, kNone}});
  }

  int emit(const Instruction& instruction) {
    const auto index = std::ranges::find(code_, instruction) - code_.begin();
    if (index == std::ssize(code_)) code_.push_back(instruction);
    return static_cast<int>(index);
  }

  std::vector<Instruction>& code_;
  std::vector<int> adjoints_;
  std::vector<bool> varies_;  // with the score, or with a captured float
  int one_ = number(1);
};

}  // namespace

void differentiate(Program& program) { static_cast<void>(Differentiation(program)); }

}  // namespace tileattn
