#include "cpu/mask_mod.hpp"

#include "cpu/interpreter.hpp"
#include "cpu/interval_evaluator.hpp"

namespace tileattn::cpu {

struct MaskMod::Evaluators {
  explicit Evaluators(const Function::Body& function)
      : intervals(function),
        interpreter(function, {&function.program->result, 1}),
        keeps(interpreter.values<std::uint8_t>(function.program->result)) {}

  IntervalEvaluator intervals;
  Interpreter interpreter;
  const std::uint8_t* keeps;
};

MaskMod::MaskMod(const Function::Body* function)
    : evaluators_(function != nullptr ? std::make_unique<Evaluators>(*function) : nullptr) {}

MaskMod::~MaskMod() = default;

Coverage MaskMod::bound(const ScoreBlock& block) {
  const auto [always, sometimes] = evaluators_->intervals.bounds<bool>(block);
  return always ? Coverage::all : sometimes ? Coverage::some : Coverage::none;
}

Coverage MaskMod::evaluate(const ScoreBlock& block, std::int64_t origin, std::uint32_t* words,
                           int pitch) {
  if (const Coverage proven = bound(block); proven != Coverage::some) return proven;
  const auto rows = static_cast<int>(block.rows.end - block.rows.begin);
  std::int64_t key = block.keys.begin - origin;
  std::int64_t kept = 0;
  evaluators_->interpreter.run(block, nullptr, [&](int /*first*/, int count) {
    const std::uint8_t* keeps = evaluators_->keeps;
    for (int done = 0; done < count; done += rows, keeps += rows, ++key) {
      std::uint32_t* const __restrict word = words + key / kKeysPerWord * pitch;
      const auto place = static_cast<int>(key % kKeysPerWord);
      int of_key = 0;
      for (int row = 0; row < rows; ++row) {
        word[row] |= std::uint32_t{keeps[row]} << place;
        of_key += keeps[row];
      }
      kept += of_key;
    }
  });
  if (kept == 0) return Coverage::none;
  return kept == rows * (block.keys.end - block.keys.begin) ? Coverage::all : Coverage::some;
}

}  // namespace tileattn::cpu
