#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace tileattn {

/// A Paging whose shapes have been checked. Its tensors may still hold anything.
struct Requests {
  std::int64_t batch = 0;
  std::int64_t new_tokens = 0;  ///< of each request or, packed, of all
  std::int64_t capacity = 0;    ///< the most keys that a request can hold
  Cache cache = {};
  Strided cu_seqlens = {};
};

inline Requests requests_of(const Problem& problem) {
  return {problem.batch, problem.seq_q, problem.seq_k, problem.cache, problem.cu_seqlens_q};
}

/// An entry of an int32 or int64 tensor in host memory, `further` elements after a sample's first.
inline std::int64_t read_index(const Strided& tensor, std::int64_t batch,
                               std::int64_t further = 0) {
  const std::int64_t at = batch * tensor.batch_stride + further;
  if (tensor.dtype == DType::int32) return static_cast<const std::int32_t*>(tensor.data)[at];
  return static_cast<const std::int64_t*>(tensor.data)[at];
}

}  // namespace tileattn
