#pragma once

#include "cuda/tools/typical_shapes.hpp"

namespace tileattn::cuda {

inline ProblemShape with_shared_bias(ProblemShape shape) {
  shape = backward_of(with_features(shape, "bias"));
  shape.batch_shares_bias = shape.d_bias_sums[0] = true;
  return shape;
}

}  // namespace tileattn::cuda
