// Bounds a function's value over a block of scores, by interval arithmetic.
#pragma once

#include <cstddef>
#include <vector>

#include "core/function/program.hpp"
#include "cpu/operation_kernels.hpp"
#include "cpu/score_block.hpp"
#include "device/shared/intervals.hpp"

namespace tileattn::cpu {

/// It belongs to one thread.
class IntervalEvaluator {
 public:
  explicit IntervalEvaluator(const Function::Body& function);

  /// T is the type of the function's result. The block may have any size, and any scores.
  template <class T>
  device::ops::Interval<T> bounds(const ScoreBlock& block) {
    evaluate(block);
    return interval<T>(function_.program->result);
  }

 private:
  struct alignas(device::i64) Register {
    std::byte bytes[sizeof(device::ops::Interval<device::i64>)];
  };

  template <class T>
  device::ops::Interval<T>& interval(int instruction) {
    return *reinterpret_cast<device::ops::Interval<T>*>(registers_[instruction].bytes);
  }

  void evaluate(const ScoreBlock& block);

  /// The range of the entries that it may touch, or everything if those are too many to scan.
  template <class T>
  device::ops::Interval<T> bounds_of_load(const Instruction& load);

  const Function::Body& function_;

  // By instruction.
  std::vector<Register> registers_;
  std::vector<OperationKernel> kernels_;
};

}  // namespace tileattn::cpu
