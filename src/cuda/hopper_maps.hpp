// The tensor maps through which the Hopper kernels read their inputs.
#pragma once

#include "core/problem.hpp"
#include "device/shared/tensor.hpp"
#include "runtime/kernel.hpp"

namespace tileattn::cuda {

/// Whether TMA can read it: no stride may be negative, or beyond its range.
bool suits_tma(const Rows<const void>& rows);

/// The same of q, k and v.
bool suits_hopper(const Problem& problem);

/// Describes the tensors of a problem to a kernel whose tiles are `d_head` wide.
struct MapMaker {
  const Problem& problem;
  const runtime::Kernel& reader;
  int d_head;

  /// For a tensor with the rows and heads of q.
  void like_q(device::TensorMap& map, const Rows<const void>& rows, std::int64_t dim,
              int box_rows) const;

  /// A map cannot be empty. Without visible keys q stands in, and must be masked whole.
  void like_k(device::TensorMap& map, const Rows<const void>& rows, std::int64_t dim,
              int box_rows) const;
};

}  // namespace tileattn::cuda
