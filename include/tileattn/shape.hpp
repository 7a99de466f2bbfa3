#pragma once

#include <cstdint>
#include <optional>

#include "tileattn/dtype.hpp"

namespace tileattn {

/// An attention call on a GPU, without its tensors.
struct Shape {
  DType dtype = DType::bf16;
  std::int64_t batch = 1;
  std::int64_t seq_q = 0;
  std::optional<std::int64_t> seq_k = std::nullopt;  ///< defaults to seq_q
  std::int64_t heads = 1;
  std::optional<std::int64_t> kv_heads = std::nullopt;  ///< defaults to heads
  std::int64_t dim = 0;
  bool causal = false;
};

}  // namespace tileattn
