// Single numbers on their way to and from memory.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"

namespace tileattn::device {

/// A length, an offset or the number of a page.
template <bool kPeeks = false>
__forceinline__ i64 load_index(const char* address, bool is_64_bit) {
  if constexpr (kPeeks) {
    return is_64_bit ? static_cast<i64>(ptx::peek_bits<8>(address))
                     : static_cast<int>(ptx::peek_bits<4>(address));
  } else {
    return is_64_bit ? static_cast<i64>(ptx::load_bits<8>(address))
                     : static_cast<int>(ptx::load_bits<4>(address));
  }
}

/// Reads one number from global memory, where it is a float or an element.
template <Element kElement>
__forceinline__ float load_number(const char* address, bool is_fp32) {
  return is_fp32 ? as_float(ptx::load_bits<4>(address))
                 : ptx::unpack<kElement>(ptx::load_bits<bytes_of(kElement)>(address), 0);
}

/// Writes one number to global memory, as it is or rounded to an element.
template <Element kElement>
__forceinline__ void store_number(char* address, float number, bool is_fp32) {
  if (is_fp32) {
    ptx::store_global(address, number);
  } else {
    ptx::store_global(address, static_cast<u16>(ptx::pack<kElement>(number, 0)));
  }
}

/// Writes a count, or a pair of 16-bit numbers, to global memory.
__forceinline__ void store_word(char* address, u32 bits) {
  ptx::store_global(address, as_float(bits));
}

__forceinline__ float load_shared_number(u32 address) {
  u32 bits;
  ptx::load_shared(address, bits);
  return as_float(bits);
}

}  // namespace tileattn::device
