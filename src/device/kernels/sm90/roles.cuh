// What all Hopper kernels have in common: a warpgroup of producers, and consumers who take their
// registers.
#pragma once

#include "device/ptx/warpgroup.cuh"
#include "device/shared/hopper_rules.hpp"
#include "device/tile/thread.cuh"

namespace tileattn::device::hopper {

/// Calls produce(warp) on each of the first four warps, and consume(warp) on the other warps, which
/// it counts from 0.
template <int kConsumers, class Produce, class Consume>
__forceinline__ void take_roles(Produce produce, Consume consume) {
  const int own_warp = static_cast<int>(warp());
  if (own_warp < 4) {
    ptx::shrink_registers_to<producer_registers(kConsumers)>();
    produce(own_warp);
  } else {
    ptx::grow_registers_to<consumer_registers(kConsumers)>();
    consume(own_warp - 4);
  }
}

/// How many rows of a ragged sequence's first box lie before the sequence.
///
/// TMA gives zeros outside an axis, and a weight of 0 would not cancel a NaN in a neighbour's rows.
/// A map can begin its row axis at any origin, but cannot end it just anywhere. So the boxes end
/// with the sequence, and the one that is not full is the first.
template <int kRows>
__forceinline__ int rows_before(int length) {
  return static_cast<int>(round_up<u32>(max_of(length, 1), kRows)) - length;
}

}  // namespace tileattn::device::hopper
