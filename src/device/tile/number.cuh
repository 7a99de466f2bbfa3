#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"

namespace tileattn::device {

/// Writes one number to global memory, as it is or rounded to 16 bits.
template <Element kElement>
__forceinline__ void store_number(char* address, float number, bool is_fp32) {
  if (is_fp32) {
    ptx::store_global(address, number);
  } else {
    ptx::store_global(address, static_cast<u16>(ptx::pack<kElement>(number, 0)));
  }
}

__forceinline__ float load_shared_number(u32 address) {
  u32 bits;
  ptx::load_shared(address, bits);
  return as_float(bits);
}

}  // namespace tileattn::device
