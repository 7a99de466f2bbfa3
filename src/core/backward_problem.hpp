#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace tileattn {

/// The gradient of a bias or of sinks. Strides count elements; one of zero marks an axis that is
/// summed over.
struct SummedGradient {
  void* data = nullptr;  ///< null when it is not wanted, or has no elements
  DType dtype = DType::fp32;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t key_stride = 0;

  explicit operator bool() const { return data != nullptr; }
};

/// A backward call that has been validated. The forward's results are only read, and its
/// `workspace` has the size that the back end asked for. It may be empty(), and still have
/// gradients to zero.
struct BackwardProblem : Problem {
  Rows<const void> d_out = {};
  Rows<const float> d_lse = {};  ///< data is null when there is none
  Rows<void> d_q = {}, d_k = {}, d_v = {};
  SummedGradient d_bias = {}, d_sinks = {};
  bool deterministic = false;
};

}  // namespace tileattn
