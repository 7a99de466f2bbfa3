// Turns an expression into a program and its launch arguments.
#include "core/function/program.hpp"

#include <algorithm>
#include <atomic>
#include <unordered_map>

#include "util/text.hpp"

namespace tileattn {
namespace {

/// Equal literals stay apart, or the program would depend on their values.
class Lowering {
 public:
  explicit Lowering(Function::Body& body) : body_(body) { program.result = add(body.result); }

  Program program;

 private:
  int add(const Expression& expression) {  // NOLINT(misc-no-recursion): the depth is limited
    const Expression::Node& node = expression.node();
    if (const auto found = added_.find(&node); found != added_.end()) return found->second;
    Instruction instruction{node.op, node.dtype};
    for (int n = 0; const Expression& operand : node.operands)
      instruction.operands[n++] = add(operand);
    if (node.op == Op::load) instruction.slot = slot_of(*node.array);
    if (node.op == Op::literal || node.op == Op::divisor) {
      instruction.slot = static_cast<int>(body_.literals.size());
      body_.literals.push_back(node.value);
      program.words += instruction.words();
    }
    const auto index = std::ranges::find(program.code, instruction) - program.code.begin();
    if (index == kMostInstructions)
      refuse("the function has more than ", index, " operations; use a captured table");
    if (index == std::ssize(program.code)) program.code.push_back(instruction);
    return added_[&node] = static_cast<int>(index);
  }

  int slot_of(const ConstView& array) {
    const auto slot = std::ranges::find(arrays_, &array) - arrays_.begin();
    if (slot == std::ssize(arrays_)) {
      arrays_.push_back(&array);
      body_.arrays.push_back(array);
      program.arrays.push_back({array.dtype, array.shape.rank()});
      program.words += program.arrays.back().words();
    }
    return static_cast<int>(slot);
  }

  Function::Body& body_;
  std::unordered_map<const Expression::Node*, int> added_;
  std::vector<const ConstView*> arrays_;
};

std::size_t hash_of(const Program& program) {
  std::size_t hash = 0;
  for (const Instruction& instruction : program.code) {
    hash = 31 * hash + static_cast<std::size_t>(instruction.op);
    for (const int input : instruction.inputs()) hash = 31 * hash + input;
  }
  return hash;
}

/// It takes no lock, so a fork cannot leave it locked. Two threads that miss at once only cause a
/// kernel to be loaded twice.
const Program* interned(Program program) {
  struct Entry {
    Program program;
    const Entry* next;
  };
  static std::array<std::atomic<const Entry*>, 1021> buckets{};
  std::atomic<const Entry*>& head = buckets[hash_of(program) % buckets.size()];
  for (const Entry* entry = head.load(); entry != nullptr; entry = entry->next) {
    const Program& known = entry->program;
    if (known.result == program.result && known.arrays == program.arrays &&
        std::ranges::equal(std::span(known.code).first(known.result + 1), program.code))
      return &known;
  }
  if (program.code.back().dtype == DType::fp32) differentiate(program);
  auto* entry = new Entry{std::move(program), head.load()};
  while (!head.compare_exchange_weak(entry->next, entry)) {
  }
  return &entry->program;
}

}  // namespace

std::span<const int> Instruction::inputs() const {
  return {operands.begin(), std::ranges::find(operands, kNone)};
}

bool Program::uses(Op op) const {
  return std::ranges::count(std::span(code).first(result + 1), op, &Instruction::op) > 0;
}

std::vector<bool> Program::needed_by(std::span<const int> results) const {
  std::vector<bool> is_needed(code.size());
  for (const int index : results) is_needed[index] = true;
  for (auto index = std::ssize(code) - 1; index >= 0; --index) {
    for (const int input : code[index].inputs())
      is_needed[input] = is_needed[input] || is_needed[index];
  }
  return is_needed;
}

Function::Function(const Expression& result) {
  Body body{result};
  Lowering lowering(body);
  if (lowering.program.words > kMostWords) {
    refuse("the function's numbers and captured arrays take ", 4 * lowering.program.words,
           " bytes of launch arguments, but the most is ", 4 * kMostWords,
           "; put the numbers in one captured array");
  }
  body.program = interned(std::move(lowering.program));
  body_ = std::make_shared<const Body>(std::move(body));
}

std::span<const ConstView> Function::arrays() const {
  return body_ ? body_->arrays : std::span<const ConstView>{};
}

}  // namespace tileattn
