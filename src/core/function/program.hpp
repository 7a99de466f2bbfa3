// A mask or score function as the back ends take it: a program, which is compiled or interpreted,
// and the numbers and arrays that it reads when it runs.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "tileattn/function.hpp"

namespace tileattn {

inline constexpr int kMostInstructions = 1024;  // of a function, without its derivatives

/// Of a function's launch arguments, in 32 bits.
inline constexpr int kMostWords = 256;

inline constexpr int kOpCount = static_cast<int>(Op::where) + 1;

/// As the Op and its function in device/shared/operations.hpp are spelled.
std::string_view name_of(Op op);

/// The bits of a boolean, an integer or a float. An int32 is sign-extended.
using Bits = std::int64_t;

/// Computes one value. The operands of an operation have been cast to one dtype, but for the
/// condition of `where` and the indices of a load.
struct Instruction {
  static constexpr int kNone = -1;

  Op op;
  DType dtype;                                                 ///< boolean, int32, int64 or fp32
  std::array<int, 4> operands = {kNone, kNone, kNone, kNone};  ///< earlier instructions

  /// Of a literal or a divisor, its place among the literals. Of a load, that of its array. A
  /// divisor is an int32 from 1 on, and only ever the second operand of floor_divide or remainder.
  int slot = kNone;
  float constant = 0;  ///< the value of a literal without a slot, which a derivative needed

  friend bool operator==(const Instruction&, const Instruction&) = default;

  [[nodiscard]] std::span<const int> inputs() const;

  /// What a literal or a divisor takes of the launch arguments.
  [[nodiscard]] int words() const { return op == Op::divisor ? 3 : dtype == DType::int64 ? 2 : 1; }
};

/// Equal functions share one, which is never destroyed. So its address identifies it.
struct Program {
  struct Array {
    DType dtype;
    int rank;

    [[nodiscard]] int words() const { return 2 + 2 * rank; }

    friend bool operator==(const Array&, const Array&) = default;
  };

  /// The derivative of the result with respect to what a load of floats gave.
  struct Partial {
    int load;
    int derivative;
  };

  /// Whether the value, and not only a derivative, needs such an instruction.
  [[nodiscard]] bool uses(Op op) const;

  /// For each instruction, whether any of the `results` needs it.
  [[nodiscard]] std::vector<bool> needed_by(std::span<const int> results) const;

  std::vector<Instruction> code;  ///< up to `result` the value, and then its derivatives
  std::vector<Array> arrays;
  int result = 0;

  // Of a float result.
  int slope = Instruction::kNone;  ///< the derivative with respect to the score, unless that is 1
  std::vector<Partial> partials = {};

  int words = 0;  ///< of all its launch arguments
};

struct Expression::Node {
  Op op;
  DType dtype;
  std::vector<Expression> operands = {};
  Bits value = 0;                               ///< of a literal or a divisor
  std::shared_ptr<const ConstView> array = {};  ///< of a load
  int depth = 0;
};

struct Function::Body {
  Expression result;
  const Program* program = nullptr;
  std::vector<Bits> literals = {};
  std::vector<ConstView> arrays = {};
};

/// Appends the instructions of the slope and the partials.
void differentiate(Program& program);

}  // namespace tileattn
