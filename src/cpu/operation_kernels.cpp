#include "cpu/operation_kernels.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <type_traits>
#include <utility>

#include "device/shared/intervals.hpp"

namespace tileattn::cpu {
namespace {

namespace ops = device::ops;

/// Reads an operand's register.
template <class T>
struct OperandReader {
  explicit OperandReader(const void* operand) : values(static_cast<const T*>(operand)) {}
  T operator[](int i) const { return values[i]; }

  const T* values;
};

/// As bytes, because GCC does not vectorise a loop that converts a bool or selects by it.
template <>
struct OperandReader<bool> {
  explicit OperandReader(const void* operand) : bytes(static_cast<const std::uint8_t*>(operand)) {}
  bool operator[](int i) const { return bytes[i] != 0; }

  const std::uint8_t* bytes;
};

template <>
struct OperandReader<device::Divisor> {
  explicit OperandReader(const void* operand)
      : divisor(*static_cast<const device::Divisor*>(operand)) {}
  device::Divisor operator[](int /*i*/) const { return divisor; }

  device::Divisor divisor;
};

template <bool kOnIntervals>
class OperationTable {
 public:
  static OperationKernel find(const Program& program, const Instruction& instruction) {
    const Instruction& last = program.code[instruction.inputs().back()];
    if (last.op == Op::divisor) return by_divisor(instruction.op);
    return with_value_type(last.dtype, [&]<class T>(T /*tag*/) {
      return instruction.op == Op::cast ? cast_from<T>(instruction.dtype) : on<T>(instruction.op);
    });
  }

 private:
  template <class T>
  using Held = std::conditional_t<kOnIntervals, ops::Interval<T>, T>;

  template <class Result, class F, class... Readers>
  static void loop(Result* __restrict results, int count, F f, Readers... operands) {
    for (int i = 0; i < (kOnIntervals ? 1 : count); ++i) results[i] = f(operands[i]...);
  }

  template <class... Operands, class F>
  static OperationKernel kernel(F /*f*/) {
    return [](const OperandRegisters& operands, void* result, int count) {
      [&]<std::size_t... kN>(std::index_sequence<kN...> /*numbers*/) {
        loop(static_cast<std::invoke_result_t<F, Operands...>*>(result), count, F{},
             OperandReader<Operands>(operands[kN])...);
      }(std::index_sequence_for<Operands...>{});
    };
  }

  template <class From>
  static OperationKernel cast_from(DType to) {
    return with_value_type(to, []<class To>(To /*tag*/) {
      return kernel<Held<From>>([](auto x) { return ops::cast<To>(x); });
    });
  }

#define TILEATTN_OPERATION(name, ...) \
  if (op == Op::name) return kernel<__VA_ARGS__>([](auto... x) { return ops::name(x...); })

  static OperationKernel by_divisor(Op op) {
    TILEATTN_OPERATION(floor_divide, Held<int>, device::Divisor);
    TILEATTN_OPERATION(remainder, Held<int>, device::Divisor);
    return nullptr;
  }

  /// An expression has no operation for which this gives null.
  template <class T>
  static OperationKernel on(Op op) {
    using X = Held<T>;
    TILEATTN_OPERATION(where, Held<bool>, X, X);
    if constexpr (!ops::kIsBool<T>) {
      TILEATTN_OPERATION(negate, X);
      TILEATTN_OPERATION(abs, X);
      TILEATTN_OPERATION(add, X, X);
      TILEATTN_OPERATION(subtract, X, X);
      TILEATTN_OPERATION(multiply, X, X);
      TILEATTN_OPERATION(floor_divide, X, X);
      TILEATTN_OPERATION(remainder, X, X);
      TILEATTN_OPERATION(power, X, X);
      TILEATTN_OPERATION(minimum, X, X);
      TILEATTN_OPERATION(maximum, X, X);
      TILEATTN_OPERATION(less, X, X);
      TILEATTN_OPERATION(less_equal, X, X);
      TILEATTN_OPERATION(equal, X, X);
    }
    if constexpr (ops::kIsFloat<T>) {
      TILEATTN_OPERATION(floor, X);
      TILEATTN_OPERATION(ceil, X);
      TILEATTN_OPERATION(exp, X);
      TILEATTN_OPERATION(exp2, X);
      TILEATTN_OPERATION(log, X);
      TILEATTN_OPERATION(log2, X);
      TILEATTN_OPERATION(sqrt, X);
      TILEATTN_OPERATION(tanh, X);
      TILEATTN_OPERATION(sigmoid, X);
      TILEATTN_OPERATION(erf, X);
      TILEATTN_OPERATION(sin, X);
      TILEATTN_OPERATION(cos, X);
      TILEATTN_OPERATION(divide, X, X);
    } else {
      TILEATTN_OPERATION(invert, X);
      TILEATTN_OPERATION(bit_and, X, X);
      TILEATTN_OPERATION(bit_or, X, X);
      TILEATTN_OPERATION(bit_xor, X, X);
      if constexpr (!ops::kIsBool<T>) {
        TILEATTN_OPERATION(shift_left, X, X);
        TILEATTN_OPERATION(shift_right, X, X);
      }
    }
    return nullptr;
  }

#undef TILEATTN_OPERATION
};

}  // namespace

OperationKernel kernel_on_values(const Program& program, const Instruction& instruction) {
  return OperationTable<false>::find(program, instruction);
}

OperationKernel kernel_on_intervals(const Program& program, const Instruction& instruction) {
  return OperationTable<true>::find(program, instruction);
}

void write_literal(const Function::Body& function, const Instruction& literal, void* result,
                   int count) {
  const Bits bits = literal.slot != Instruction::kNone ? function.literals[literal.slot]
                                                       : std::bit_cast<int>(literal.constant);
  if (literal.op == Op::divisor) {
    std::construct_at(static_cast<device::Divisor*>(result), static_cast<int>(bits));
  } else if (literal.dtype == DType::fp32) {
    std::fill_n(static_cast<float*>(result), count, std::bit_cast<float>(static_cast<int>(bits)));
  } else {
    with_value_type(literal.dtype, [&]<class T>(T /*tag*/) {
      std::fill_n(static_cast<T*>(result), count, static_cast<T>(bits));
    });
  }
}

}  // namespace tileattn::cpu
