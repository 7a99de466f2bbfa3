#include "cpu/score_mod.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "cpu/captured_gradient.hpp"
#include "cpu/captured_loads.hpp"
#include "cpu/interpreter.hpp"

namespace tileattn::cpu {
namespace {

std::int64_t score_count(const ScoreBlock& block) {
  return (block.rows.end - block.rows.begin) * (block.keys.end - block.keys.begin);
}

/// Those of the loads from arrays whose gradients are wanted.
std::vector<Program::Partial> wanted_partials(const BackwardProblem& problem) {
  if (problem.score_mod == nullptr || problem.d_captured.empty()) return {};
  const Program& program = *problem.score_mod->program;
  std::vector<Program::Partial> partials = program.partials;
  std::erase_if(partials, [&](const Program::Partial& partial) {
    return !problem.d_captured[program.code[partial.load].slot];
  });
  return partials;
}

}  // namespace

/// The value and, for a backward pass, the slope.
class ScoreMod::Value {
 public:
  Value(const Function::Body& function, bool with_slope)
      : result_(function.program->result),
        slope_(with_slope ? function.program->slope : Instruction::kNone),
        interpreter_(function, std::array{result_, has_slope() ? slope_ : result_}) {}

  void apply(const ScoreBlock& block, float* scores) {
    if (has_slope()) slopes_.resize(score_count(block));
    interpreter_.run(block, scores, [&](int first, int count) {
      std::copy_n(interpreter_.values<float>(result_), count, scores + first);
      if (has_slope()) std::copy_n(interpreter_.values<float>(slope_), count, &slopes_[first]);
    });
  }

  void pass_back(float* gradients) const {
    for (std::size_t i = 0; i < slopes_.size(); ++i) {
      const float slope = slopes_[i];
      gradients[i] *= gradients[i] == 0 ? 0 : slope;
    }
  }

 private:
  [[nodiscard]] bool has_slope() const { return slope_ != Instruction::kNone; }

  int result_;
  int slope_;
  Interpreter interpreter_;
  std::vector<float> slopes_;
};

/// The derivatives with respect to the captured arrays. They are evaluated only once the scores'
/// gradients are known, so that a function of many loads keeps no block of values for each.
class ScoreMod::Partials {
 public:
  explicit Partials(const BackwardProblem& problem)
      : program_(*problem.score_mod->program),
        partials_(wanted_partials(problem)),
        interpreter_(*problem.score_mod, results()) {
    for (const std::optional<View>& gradient : problem.d_captured)
      sums_.emplace_back(gradient ? std::optional(CapturedGradient(*gradient)) : std::nullopt);
  }

  void remember(const ScoreBlock& block, const float* scores) {
    block_ = block;
    scores_.assign(scores, scores + score_count(block));
  }

  void add(const float* gradients) {
    interpreter_.run(block_, scores_.data(), [&](int first, int count) {
      for (const Program::Partial& partial : partials_) add(partial, gradients + first, count);
    });
  }

  void flush() {
    for (std::optional<CapturedGradient>& sums : sums_) {
      if (sums) sums->flush();
    }
  }

 private:
  [[nodiscard]] std::vector<int> results() const {
    std::vector<int> results;
    for (const auto [load, derivative] : partials_) {
      results.push_back(derivative);
      for (const int index : program_.code[load].inputs()) results.push_back(index);
    }
    return results;
  }

  void add(const Program::Partial& partial, const float* gradients, int count) {
    const Instruction& load = program_.code[partial.load];
    CapturedGradient& sums = *sums_[load.slot];
    OperandRegisters indices{};
    for (int n = 0; const int index : load.inputs())
      indices[n++] = interpreter_.values<void>(index);
    std::array<std::int64_t, Interpreter::kCapacity> offsets;
    locate_entries(program_, load, sums.view(), indices, count, offsets.data());
    const auto* const derivatives = interpreter_.values<float>(partial.derivative);
    for (int i = 0; i < count; ++i) {
      if (gradients[i] != 0) sums.add(offsets[i], double{gradients[i]} * derivatives[i]);
    }
  }

  const Program& program_;
  std::vector<Program::Partial> partials_;
  Interpreter interpreter_;
  std::vector<std::optional<CapturedGradient>> sums_;  // by array
  ScoreBlock block_{};
  std::vector<float> scores_;
};

ScoreMod::ScoreMod(const Problem& problem) {
  if (problem.score_mod != nullptr)
    value_ = std::make_unique<Value>(*problem.score_mod, /*with_slope=*/false);
}

ScoreMod::ScoreMod(const BackwardProblem& problem) {
  if (problem.score_mod != nullptr)
    value_ = std::make_unique<Value>(*problem.score_mod, /*with_slope=*/true);
  if (has_captured_gradients(problem)) partials_ = std::make_unique<Partials>(problem);
}

ScoreMod::~ScoreMod() = default;

void ScoreMod::apply(const ScoreBlock& block, float* scores) {
  if (partials_) partials_->remember(block, scores);
  value_->apply(block, scores);
}

void ScoreMod::pass_back(float* gradients) {
  if (partials_) partials_->add(gradients);
  value_->pass_back(gradients);
}

bool ScoreMod::sums_captured() const { return partials_ != nullptr; }

void ScoreMod::flush_captured() { partials_->flush(); }

bool has_captured_gradients(const BackwardProblem& problem) {
  return !wanted_partials(problem).empty();
}

}  // namespace tileattn::cpu
