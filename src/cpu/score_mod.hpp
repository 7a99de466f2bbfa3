#pragma once

#include <memory>

#include "core/problem.hpp"
#include "cpu/score_block.hpp"

namespace tileattn::cpu {

/// One thread's means to apply a score function and its derivatives. Nothing is inline: see
/// simd/vector.hpp. If the problem has no score_mod, only sums_captured() may be called.
class ScoreMod {
 public:
  explicit ScoreMod(const Problem& problem);
  explicit ScoreMod(const BackwardProblem& problem);
  ~ScoreMod();

  /// Replaces the block's scores with the function's values.
  void apply(const ScoreBlock& block, float* scores);

  /// Replaces the gradient of the values that apply() last gave with that of its scores, and sums
  /// the captured arrays' terms. A zero stays, because a hidden score's derivatives may be NaN.
  void pass_back(float* gradients);

  /// Whether flush_captured() is needed.
  [[nodiscard]] bool sums_captured() const;

  /// Adds the terms since the last call to d_captured. Only one thread may do so at a time.
  void flush_captured();

 private:
  class Value;
  class Partials;

  std::unique_ptr<Value> value_;
  std::unique_ptr<Partials> partials_;  // null if none is wanted
};

/// Whether a backward pass adds to any of d_captured.
bool has_captured_gradients(const BackwardProblem& problem);

}  // namespace tileattn::cpu
