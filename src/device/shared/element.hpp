#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// The 16-bit formats. Kernels never hold one alone: two travel in a u32, the first in its low
/// half.
enum class Element { fp16, bf16 };

constexpr Element element_of(const auto& config) {
  return config.dtype == decltype(config.dtype)::fp16 ? Element::fp16 : Element::bf16;
}

/// Eight elements: the most that a thread moves with one instruction.
struct alignas(16) Chunk {
  u32 pairs[4];
};

/// NaN as a float, and as a pair in either format.
inline constexpr u32 kNanBits = 0x7fff7fff;

inline constexpr int kElementBytes = 2;
inline constexpr int kChunkElements = 8;
inline constexpr int kChunkBytes = 16;

}  // namespace tileattn::device
