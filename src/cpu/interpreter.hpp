// Evaluates a function's program on blocks of scores. Each instruction is a loop over registers of
// a few hundred values, so that dispatching it costs little.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/function/program.hpp"
#include "cpu/operation_kernels.hpp"
#include "cpu/score_block.hpp"

namespace tileattn::cpu {

/// It belongs to one thread.
class Interpreter {
 public:
  /// The values in a register. A block has no more rows than this, and no more keys.
  static constexpr int kCapacity = 512;

  /// Computes the instructions `results`, and only what they need.
  Interpreter(const Function::Body& function, std::span<const int> results);

  /// Evaluates the block a few whole keys at a time. Each time it calls `visit(first, count)`, and
  /// the results are then those of `count` of the block's scores from `first` on. `visit` may
  /// overwrite those `scores`, which may be null if nothing reads them.
  template <class Visit>
  void run(const ScoreBlock& block, const float* scores, Visit visit) {
    begin(block);
    for (int key = 0, step = kCapacity / rows_; key < keys_; key += step) {
      const int keys = std::min(step, keys_ - key);
      evaluate(key, keys, scores);
      visit(key * rows_, keys * rows_);
    }
  }

  /// The values of one of the `results`. The address never changes.
  template <class T>
  [[nodiscard]] const T* values(int instruction) const {
    return static_cast<const T*>(expanded_[instruction]);
  }

 private:
  /// What a value varies with, as a set of bits. It is computed only as often as that changes.
  enum Level { kBySequence, kByRow, kByKey, kByScore };

  struct Step {
    const Instruction* instruction;
    OperationKernel kernel;  ///< null for a load
    OperandRegisters operands;
    void* result;
  };

  /// Repeats a value of each row, or of each key, for all its scores.
  struct Expansion {
    DType dtype;
    const void* from;
    void* to;
  };

  void add(int index);
  void* new_register(DType dtype);

  /// The register that has an instruction's value for each score.
  void* expanded(int index);

  void begin(const ScoreBlock& block);
  void evaluate(int first_key, int keys, const float* scores);
  void execute(Level level, int count);

  [[nodiscard]] int* indices(Op op) const { return static_cast<int*>(inputs_[std::size_t(op)]); }

  const Function::Body& function_;
  std::vector<std::unique_ptr<std::byte[]>> memory_;

  // By instruction.
  std::vector<Level> levels_;
  std::vector<void*> registers_;
  std::vector<void*> expanded_;

  std::array<void*, std::size_t(Op::literal)> inputs_{};  // by Op; null for those not read
  std::array<std::vector<Step>, kByScore + 1> steps_;
  std::vector<Expansion> row_expansions_;
  std::vector<Expansion> key_expansions_;

  std::optional<std::int64_t> batch_;
  int rows_ = 0;
  int keys_ = 0;
};

}  // namespace tileattn::cpu
