#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/problem.hpp"
#include "core/requests.hpp"

namespace tileattn {

/// Checked rotary tables: row_stride lies between positions, and key_stride between angles.
struct RotaryTables {
  Strided cos = {}, sin = {};  ///< of one dtype
  std::int64_t pairs = 0;      ///< 0 if there is no RoPE
  bool interleaved = false;
  std::int64_t positions = std::numeric_limits<std::int64_t>::max();
};

/// A call of append_kv() that has been validated.
struct AppendProblem {
  DType dtype = DType::fp32;
  Device device;
  Requests requests = {};
  std::int64_t kv_heads = 0;
  std::int64_t dim = 0;
  std::int64_t dim_v = 0;

  Rows<const void> k = {}, v = {};
  Rows<void> k_cache = {}, v_cache = {};

  RotaryTables rotary = {};

  [[nodiscard]] bool empty() const {
    return std::min({requests.batch, requests.new_tokens, kv_heads, requests.capacity}) == 0;
  }
};

}  // namespace tileattn
