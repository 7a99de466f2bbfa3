#pragma once

#include <cstdint>
#include <memory>

#include "cpu/score_block.hpp"
#include "tileattn/function.hpp"

namespace tileattn::cpu {

/// One thread's means to evaluate a mask function. Nothing is inline: see simd/vector.hpp.
class MaskMod {
 public:
  static constexpr int kKeysPerWord = 32;

  /// If the function is null, nothing else may be called.
  explicit MaskMod(const Function::Body* function);
  ~MaskMod();

  /// What intervals prove, of a block of any size. `some` means that they do not decide it.
  Coverage bound(const ScoreBlock& block);

  /// The exact coverage. If that is `some`, it has set a bit for each score that is kept, in
  /// `words` that were zero: (groups of kKeysPerWord keys from `origin` on, `pitch` rows).
  Coverage evaluate(const ScoreBlock& block, std::int64_t origin, std::uint32_t* words, int pitch);

 private:
  struct Evaluators;

  std::unique_ptr<Evaluators> evaluators_;
};

}  // namespace tileattn::cpu
