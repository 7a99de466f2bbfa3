// Mask and score functions as CUDA text, and the launch arguments that this text reads.
#pragma once

#include <string>

#include "core/function/program.hpp"
#include "core/problem.hpp"
#include "device/shared/function_arguments.hpp"

namespace tileattn::cuda {

/// Null if a call has none.
struct Programs {
  const Program* score = nullptr;
  const Program* mask = nullptr;

  friend bool operator==(const Programs&, const Programs&) = default;
  explicit operator bool() const { return score != nullptr || mask != nullptr; }

  [[nodiscard]] int words() const {
    return (score != nullptr ? score->words : 0) + (mask != nullptr ? mask->words : 0);
  }
};

/// Defines the ScoreMod and the MaskMod of device/attention/functions.cuh.
std::string source_of(Programs programs);

/// Fills in the `words`. Either function may be null.
void set_words(device::FunctionArguments& arguments, const Function::Body* score,
               const Function::Body* mask);

}  // namespace tileattn::cuda
