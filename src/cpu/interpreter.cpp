#include "cpu/interpreter.hpp"

#include <cstring>
#include <numeric>

#include "core/describe.hpp"
#include "cpu/captured_loads.hpp"

namespace tileattn::cpu {

static_assert(Interpreter::kCapacity <= kMostLoaded);

Interpreter::Interpreter(const Function::Body& function, std::span<const int> results)
    : function_(function),
      levels_(function.program->code.size()),
      registers_(levels_.size()),
      expanded_(levels_.size()) {
  const std::vector<bool> is_needed = function.program->needed_by(results);
  for (int index = 0; index < std::ssize(is_needed); ++index) {
    if (is_needed[index]) add(index);
  }
  for (const int index : results) expanded(index);
}

void Interpreter::add(int index) {
  const Program& program = *function_.program;
  const Instruction& instruction = program.code[index];
  const Op op = instruction.op;
  void* const result = registers_[index] = new_register(instruction.dtype);
  Level& level = levels_[index];
  if (op < Op::literal) {
    level = op == Op::score   ? kByScore
            : op == Op::batch ? kBySequence
            : op == Op::key   ? kByKey
                              : kByRow;
    inputs_[std::size_t(op)] = result;
  } else if (op < Op::load) {
    write_literal(function_, instruction, result, kCapacity);
  } else {
    for (const int input : instruction.inputs()) level = static_cast<Level>(level | levels_[input]);
    OperandRegisters operands{};
    for (int n = 0; const int input : instruction.inputs())
      operands[n++] = level == kByScore ? expanded(input) : registers_[input];
    const OperationKernel kernel =
        op == Op::load ? nullptr : kernel_on_values(program, instruction);
    steps_[level].push_back({&instruction, kernel, operands, result});
  }
}

void* Interpreter::new_register(DType dtype) {
  memory_.push_back(std::make_unique_for_overwrite<std::byte[]>(kCapacity * size_of(dtype)));
  return memory_.back().get();
}

void* Interpreter::expanded(int index) {
  void*& values = expanded_[index];
  if (values != nullptr) return values;
  const Level level = levels_[index];
  // A sequence's value fills its register, and so serves every level.
  if (level == kBySequence || level == kByScore) return values = registers_[index];
  const DType dtype = function_.program->code[index].dtype;
  values = new_register(dtype);
  (level == kByRow ? row_expansions_ : key_expansions_)
      .push_back({dtype, registers_[index], values});
  return values;
}

void Interpreter::begin(const ScoreBlock& block) {
  rows_ = static_cast<int>(block.rows.end - block.rows.begin);
  keys_ = static_cast<int>(block.keys.end - block.keys.begin);
  if (batch_ != block.batch) {
    batch_ = block.batch;
    if (int* batch = indices(Op::batch))
      std::fill_n(batch, kCapacity, static_cast<int>(block.batch));
    execute(kBySequence, kCapacity);
  }

  if (int* key = indices(Op::key)) std::iota(key, key + keys_, static_cast<int>(block.keys.begin));
  execute(kByKey, keys_);

  std::int64_t query = block.rows.begin / block.heads;
  std::int64_t head = block.rows.begin % block.heads;
  for (int row = 0; row < rows_; ++row) {
    const auto put = [&](Op op, std::int64_t value) {
      if (int* values = indices(op)) values[row] = static_cast<int>(value);
    };
    put(Op::head, block.first_head + head);
    put(Op::query, query);
    put(Op::position, query + block.q_offset);
    if (++head == block.heads) head = 0, ++query;
  }
  execute(kByRow, rows_);

  for (const auto& [dtype, from, to] : row_expansions_) {
    const std::int64_t row_bytes = rows_ * size_of(dtype);
    const std::int64_t bytes = std::min(kCapacity / rows_, keys_) * row_bytes;
    std::memcpy(to, from, row_bytes);
    for (std::int64_t done = row_bytes; done < bytes; done *= 2)
      std::memcpy(static_cast<std::byte*>(to) + done, to, std::min(done, bytes - done));
  }
}

void Interpreter::evaluate(int first_key, int keys, const float* scores) {
  if (void* input = inputs_[std::size_t(Op::score)])
    std::copy_n(scores + first_key * rows_, keys * rows_, static_cast<float*>(input));
  for (const Expansion& expansion : key_expansions_) {
    with_value_type(expansion.dtype, [&, rows = rows_]<class T>(T /*tag*/) {
      const T* const from = static_cast<const T*>(expansion.from) + first_key;
      T* const to = static_cast<T*>(expansion.to);
      for (int key = 0; key < keys; ++key) std::fill_n(to + key * rows, rows, from[key]);
    });
  }
  execute(kByScore, keys * rows_);
}

void Interpreter::execute(Level level, int count) {
  for (const auto& [instruction, kernel, operands, result] : steps_[level]) {
    if (kernel != nullptr) {
      kernel(operands, result, count);
    } else {
      const ConstView& array = function_.arrays[instruction->slot];
      std::array<std::int64_t, kCapacity> offsets;
      locate_entries(*function_.program, *instruction, array, operands, count, offsets.data());
      read_entries(array, offsets.data(), count, result);
    }
  }
}

}  // namespace tileattn::cpu
