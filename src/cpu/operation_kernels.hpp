// The operations of mask and score functions, each as a function over untyped registers.
#pragma once

#include <array>

#include "core/function/program.hpp"
#include "device/shared/types.hpp"

namespace tileattn::cpu {

/// Calls `visit` with a value of one of an expression's dtypes, whose type is all that matters.
template <class Visit>
decltype(auto) with_value_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::boolean:
      return visit(bool{});
    case DType::int32:
      return visit(int{});
    case DType::int64:
      return visit(device::i64{});
    default:
      return visit(float{});
  }
}

/// The registers of an instruction's operands. That of a divisor holds one device::Divisor.
using OperandRegisters = std::array<const void*, 4>;

using OperationKernel = void (*)(const OperandRegisters& operands, void* result, int count);

// Both take an instruction from Op::cast on.

/// Each register has `count` values.
OperationKernel kernel_on_values(const Program& program, const Instruction& instruction);

/// Each register has one interval, whatever the `count`.
OperationKernel kernel_on_intervals(const Program& program, const Instruction& instruction);

/// Writes the value of a literal to `count` places, or a divisor to one.
void write_literal(const Function::Body& function, const Instruction& literal, void* result,
                   int count);

}  // namespace tileattn::cpu
