#include "cpu/interval_evaluator.hpp"

#include <algorithm>
#include <array>

#include "cpu/captured_loads.hpp"

namespace tileattn::cpu {
namespace {

using device::ops::Interval;

/// Of one of the indices from Op::batch to Op::key.
Interval<int> bounds_of_index(Op op, const ScoreBlock& block) {
  const auto between = [](std::int64_t low, std::int64_t high) {
    return Interval<int>{static_cast<int>(low), static_cast<int>(high)};
  };
  if (op == Op::batch) return between(block.batch, block.batch);
  if (op == Op::key) return between(block.keys.begin, block.keys.end - 1);
  const std::int64_t first = block.rows.begin / block.heads;
  const std::int64_t last = (block.rows.end - 1) / block.heads;
  if (op == Op::query) return between(first, last);
  if (op == Op::position) return between(first + block.q_offset, last + block.q_offset);
  if (first != last) return between(block.first_head, block.first_head + block.heads - 1);
  return between(block.first_head + block.rows.begin % block.heads,
                 block.first_head + (block.rows.end - 1) % block.heads);
}

}  // namespace

IntervalEvaluator::IntervalEvaluator(const Function::Body& function)
    : function_(function), registers_(function.program->result + 1), kernels_(registers_.size()) {
  const Program& program = *function.program;
  for (int index = 0; index <= program.result; ++index) {
    const Instruction& instruction = program.code[index];
    if (instruction.op == Op::score) {
      interval<float>(index) = Interval<float>::everything();
    } else if (instruction.op == Op::divisor) {
      write_literal(function, instruction, registers_[index].bytes, 1);
    } else if (instruction.op == Op::literal) {
      with_value_type(instruction.dtype, [&]<class T>(T value) {
        write_literal(function, instruction, &value, 1);
        interval<T>(index) = Interval<T>::of(value);
      });
    } else if (instruction.op >= Op::cast) {
      kernels_[index] = kernel_on_intervals(program, instruction);
    }
  }
}

template <class T>
Interval<T> IntervalEvaluator::bounds_of_load(const Instruction& load) {
  const ConstView& array = function_.arrays[load.slot];
  std::array<std::int64_t, kMostLoaded> offsets;
  offsets[0] = 0;
  int count = 1;
  for (int axis = 0; axis < array.shape.rank(); ++axis) {
    const std::int64_t stride = array.strides[axis];
    if (stride == 0) continue;
    const int index = load.operands[axis];
    const auto size = static_cast<int>(array.shape[axis]);
    const auto [begin, end] = function_.program->code[index].dtype == DType::int32
                                  ? entries_of(interval<int>(index), size)
                                  : entries_of(interval<device::i64>(index), size);
    if (end - begin > kMostLoaded / count) return Interval<T>::everything();
    // Backwards, because the first copy overwrites the offsets that all are made from.
    for (int entry = end - 1; entry >= begin; --entry) {
      for (int i = 0; i < count; ++i)
        offsets[(entry - begin) * count + i] = offsets[i] + entry * stride;
    }
    count *= end - begin;
  }

  std::array<T, kMostLoaded> values;
  read_entries(array, offsets.data(), count, values.data());
  Interval<T> range = Interval<T>::of(values[0]);
  for (int i = 1; i < count; ++i) range = range.joined(Interval<T>::of(values[i]));
  return range;
}

void IntervalEvaluator::evaluate(const ScoreBlock& block) {
  const Program& program = *function_.program;
  for (int index = 0; index <= program.result; ++index) {
    const Instruction& instruction = program.code[index];
    if (const OperationKernel kernel = kernels_[index]) {
      OperandRegisters operands{};
      for (int n = 0; const int input : instruction.inputs())
        operands[n++] = registers_[input].bytes;
      kernel(operands, registers_[index].bytes, 1);
    } else if (instruction.op == Op::load) {
      with_value_type(instruction.dtype, [&]<class T>(T /*tag*/) {
        interval<T>(index) = bounds_of_load<T>(instruction);
      });
    } else if (instruction.op >= Op::batch && instruction.op <= Op::key) {
      interval<int>(index) = bounds_of_index(instruction.op, block);
    }
  }
}

}  // namespace tileattn::cpu
