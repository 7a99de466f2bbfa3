// The checks of the scales of e4m3 tensors. Each throws an Error that names the argument.
#pragma once

#include <cstdint>
#include <optional>

#include "core/problem.hpp"
#include "core/refusal.hpp"
#include "tileattn/attention.hpp"

namespace tileattn {

/// The tensor that a scale belongs to.
struct Scaled {
  Argument name;
  DType dtype;
  Device device;
  std::optional<std::int64_t> batch;  ///< none if its tokens do not belong to sequences
  std::int64_t kv_heads;
};

/// Checks all but the entries of a tensor.
Scale checked_fp8_scale(Argument name, const Fp8Scale& scale, const Scaled& scaled);

/// Refuses the first of a sequence's entries that is negative or not finite. They must be in host
/// memory.
void check_scale_entries(Argument name, const Scale& scale, std::int64_t sequence,
                         std::int64_t kv_heads);

}  // namespace tileattn
