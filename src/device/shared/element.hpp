// The element types of tensors and tiles. Every size in bytes is derived from bytes_of().
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// Kernels never hold one alone: two or four travel in a u32, the first in its low bits.
enum class Element { fp16, bf16, e4m3 };

inline constexpr float kLargestE4m3 = 448;

/// Which inputs are e4m3.
enum class Fp8 { none, kv, qkv };

constexpr Element element_of(const auto& config) {
  if (config.dtype == decltype(config.dtype)::e4m3) return Element::e4m3;
  return config.dtype == decltype(config.dtype)::fp16 ? Element::fp16 : Element::bf16;
}

constexpr int bytes_of(Element element, int count = 1) {
  constexpr int kSizes[] = {2, 2, 1};
  return count * kSizes[static_cast<int>(element)];
}

/// The most that a thread moves with one instruction.
struct alignas(16) Chunk {
  u32 pairs[4];
};

inline constexpr int kChunkBytes = sizeof(Chunk);

constexpr int chunk_elements(Element element) { return kChunkBytes / bytes_of(element); }

/// NaN as a float, and as a pair in either 16-bit format.
inline constexpr u32 kNanBits = 0x7fff7fff;

}  // namespace tileattn::device
