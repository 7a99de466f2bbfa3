#pragma once

#include "device/ptx/memory.cuh"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// An Operand on its way from one warp to another. It lies in shared memory as it does in the
/// registers, so that each lane reads what the lane of the same number wrote.
template <int kOuter>
struct ParkedOperand {
  u32 address;

  /// The same from a later point of the inner axis on.
  [[nodiscard]] __forceinline__ ParkedOperand from(int inner) const {
    return {address + inner * kOuter * 2};
  }

  template <int kInner>
  __forceinline__ void store(Operand<kOuter, kInner> operand) const {
    operand.fill([&](u32(&block)[4], int outer, int inner) {
      ptx::store_shared(own_chunk(outer, inner), Chunk{block[0], block[1], block[2], block[3]});
    });
  }

  template <int kWidth>
  [[nodiscard]] __forceinline__ Operand<kOuter, kWidth> slice(int start) const {
    Operand<kOuter, kWidth> part;
    part.fill([&](u32(&block)[4], int outer, int inner) {
      const Chunk chunk = ptx::load_shared(own_chunk(outer, start + inner));
#pragma unroll
      for (int r = 0; r < 4; ++r) block[r] = chunk.pairs[r];
    });
    return part;
  }

 private:
  [[nodiscard]] __forceinline__ u32 own_chunk(int outer, int inner) const {
    return from(inner).address + (outer * 2 + lane()) * kChunkBytes;
  }
};

}  // namespace tileattn::device
