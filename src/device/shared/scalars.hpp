#pragma once

namespace tileattn::device {

/// The run-time scalar options, as the kernels of every back end read them. A score as the softmax
/// gets it, times `unit`, is a logit. On a GPU, attention/score_function.cuh applies them.
struct Scalars {
  float before_cap;  ///< scale / softcap
  float before_bias;
  float unit;
  float unit_log2;  ///< unit * log2(e): the softmax works in base 2
};

}  // namespace tileattn::device
