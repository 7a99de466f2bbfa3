// Plain loads and stores. A u32 address is in shared memory, a pointer in global memory.
#pragma once

#include "device/shared/element.hpp"

namespace tileattn::device::ptx {

/// Hides where an address came from, so that the compiler steps on from it with one addition
/// instead of deriving the next address afresh.
template <class Byte>
__forceinline__ Byte* opaque(Byte* address) {
  asm("" : "+l"(address));
  return address;
}

/// No load here is `.nc`: the compiler could move that above wait_for_earlier_kernels().
__forceinline__ Chunk load_global(const char* address) {
  Chunk chunk;
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.pairs[0]), "=r"(chunk.pairs[1]), "=r"(chunk.pairs[2]),
                 "=r"(chunk.pairs[3])
               : "l"(address));
  return chunk;
}

/// An unsigned number of 1, 2, 4 or 8 bytes.
template <int kBytes>
__forceinline__ auto load_bits(const char* address) {
  if constexpr (kBytes == 8) {
    u64 bits;
    asm volatile("ld.global.u64 %0, [%1];" : "=l"(bits) : "l"(address));
    return bits;
  } else {
    u32 bits;
    asm volatile("ld.global.u%2 %0, [%1];" : "=r"(bits) : "l"(address), "n"(8 * kBytes));
    return bits;
  }
}

/// The same for memory that the kernel does not write, so that equal loads can be merged and unused
/// ones dropped. It stays behind whatever gave the number `after`.
template <int kBytes>
__forceinline__ auto load_unchanging(const char* address, int after) {
  if constexpr (kBytes == 8) {
    u64 bits;
    asm("ld.global.u64 %0, [%1];" : "=l"(bits) : "l"(address), "r"(after));
    return bits;
  } else {
    u32 bits;
    asm("ld.global.u%2 %0, [%1];" : "=r"(bits) : "l"(address), "n"(8 * kBytes), "r"(after));
    return bits;
  }
}

/// load_global() for data that no one reads again, and that the L2 should drop first.
__forceinline__ Chunk load_global_once(const char* address) {
  Chunk chunk;
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], policy;\n}"
      : "=r"(chunk.pairs[0]), "=r"(chunk.pairs[1]), "=r"(chunk.pairs[2]), "=r"(chunk.pairs[3])
      : "l"(address));
  return chunk;
}

/// The same for 8 bytes.
__forceinline__ u64 load_bits_once(const char* address) {
  u64 bits;
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "ld.global.L2::cache_hint.u64 %0, [%1], policy;\n}"
      : "=l"(bits)
      : "l"(address));
  return bits;
}

/// A number of 4 or 8 bytes that an earlier kernel may still be writing. It is good for a guess,
/// and leaves nothing in the L1 that a later load could find.
template <int kBytes>
__forceinline__ auto peek_bits(const char* address) {
  if constexpr (kBytes == 8) {
    u64 bits;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(bits) : "l"(address));
    return bits;
  } else {
    u32 bits;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(bits) : "l"(address));
    return bits;
  }
}

/// Starts to bring the address's line into the L2.
__forceinline__ void prefetch_global(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Lets the L2 drop the aligned line of 128 bytes unwritten. What it held is then undefined.
__forceinline__ void discard_global(char* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

/// Adds one atomically, and returns the old value. After `last` comes 0.
__forceinline__ u32 increment(u32* counter, u32 last = ~0U) {
  u32 before;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

__forceinline__ void add_atomically(char* address, double term) {
  asm volatile("red.relaxed.gpu.global.add.f64 [%0], %1;" ::"l"(address), "d"(term) : "memory");
}

/// Raises an unsigned word to `least`.
__forceinline__ void raise_atomically(char* address, u32 least) {
  asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(address), "r"(least) : "memory");
}

__forceinline__ void store_global(char* address, const Chunk& chunk) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(chunk.pairs[0]),
               "r"(chunk.pairs[1]), "r"(chunk.pairs[2]), "r"(chunk.pairs[3])
               : "memory");
}

__forceinline__ void store_global(char* address, float value) {
  asm volatile("st.global.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}

__forceinline__ void store_global(char* address, float first, float second) {
  asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(first), "f"(second)
               : "memory");
}

/// A predicate, where the compiler would branch around the store and the work that leads to it.
__forceinline__ void store_global_if(bool condition, char* address, u32 first, u32 second) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\n@p st.global.v2.b32 [%0], {%1, %2};\n}" ::"l"(
          address),
      "r"(first), "r"(second), "r"(u32{condition})
      : "memory");
}

__forceinline__ void store_global(char* address, u16 bits) {
  asm volatile("st.global.b16 [%0], %1;" ::"l"(address), "h"(bits) : "memory");
}

__forceinline__ void store_global(char* address, bool flag) {
  asm volatile("st.global.u8 [%0], %1;" ::"l"(address), "r"(u32{flag}) : "memory");
}

__forceinline__ Chunk load_shared(u32 address) {
  Chunk chunk;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.pairs[0]), "=r"(chunk.pairs[1]), "=r"(chunk.pairs[2]),
                 "=r"(chunk.pairs[3])
               : "r"(address)
               : "memory");
  return chunk;
}

__forceinline__ void load_shared(u32 address, u32& bits) {
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
}

__forceinline__ void load_shared(u32 address, float& first, float& second) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(first), "=f"(second)
               : "r"(address)
               : "memory");
}

__forceinline__ void store_shared(u32 address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second)
               : "memory");
}

__forceinline__ void store_shared(u32 address, const Chunk& chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.pairs[0]),
               "r"(chunk.pairs[1]), "r"(chunk.pairs[2]), "r"(chunk.pairs[3])
               : "memory");
}

__forceinline__ void store_shared(u32 address, u32 pair) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(pair) : "memory");
}

}  // namespace tileattn::device::ptx
