// Problems that stand for calls with a combination of features, such as "varlen+window+sinks".
#pragma once

#include <string_view>

#include "core/problem.hpp"
#include "cuda/common/problem_class.hpp"

namespace tileattn::cuda {

/// A plain problem of the class, with heads as wide as the tile. It has no data, so it serves only
/// to choose a kernel.
Problem sample_of(const ProblemClass& kind);

/// Case, order and separators do not matter. Throws if a word is unknown, or if no call can have
/// the combination.
Problem with_features(Problem sample, std::string_view combination);

/// The sample, as a call that saves for the backward pass.
Problem for_training(Problem sample);

}  // namespace tileattn::cuda
