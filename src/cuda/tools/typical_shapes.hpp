// Shapes that stand for whole kinds of calls, for tools that have no call at hand.
#pragma once

#include <string_view>
#include <vector>

#include "cuda/common/problem_shape.hpp"

namespace tileattn::cuda {

std::vector<ProblemClass> all_problem_classes();

/// Adds a combination of features, such as "varlen+window+sinks". Case, order and separators do not
/// matter. Throws if a word is unknown, or if no call can have the combination.
ProblemShape with_features(ProblemShape shape, std::string_view combination);

/// The forward pass of a call that will be differentiated, and its backward pass with all
/// gradients.
ProblemShape for_training(ProblemShape shape);
ProblemShape backward_of(ProblemShape shape);

}  // namespace tileattn::cuda
