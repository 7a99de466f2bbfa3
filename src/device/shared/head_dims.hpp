#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

inline constexpr int kLargestHeadDim = 512;
inline constexpr int kHeadDimStep = 8;  // other head dims are padded before they reach a kernel

/// The narrowest tile that holds a head dim: 32, 64, 96, 128, 192, 256 or 512. 0 if none does.
constexpr int native_head_dim(long long dim) {
  if (dim < 1 || dim > kLargestHeadDim) return 0;
  return round_up(static_cast<int>(dim), dim <= 128 ? 32 : dim <= 256 ? 64 : 256);
}

/// The rules for the two fields that every family's config begins with.
constexpr const char* broken_input_rule(const auto& config) {
  using DType = decltype(config.dtype);
  if (config.dtype != DType::fp16 && config.dtype != DType::bf16) {
    return "dtype must be fp16 or bf16";
  }
  if (config.d_head == 0 || config.d_head != native_head_dim(config.d_head)) {
    return "d_head must be 32, 64, 96, 128, 192, 256 or 512";
  }
  return nullptr;
}

}  // namespace tileattn::device
