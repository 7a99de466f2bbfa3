#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

template <class Byte>
Byte* opaque(Byte* address) {
  return address;
}

inline Chunk load_global(const char* address, emulator::Site site = {}) {
  Chunk chunk;
  emulator::load_global(&chunk, address, sizeof chunk, site);
  return chunk;
}

template <int kBytes>
auto load_bits(const char* address, emulator::Site site = {}) {
  u64 bits = 0;
  emulator::load_global(&bits, address, kBytes, site);
  if constexpr (kBytes == 8) {
    return bits;
  } else {
    return static_cast<u32>(bits);
  }
}

template <int kBytes>
auto load_unchanging(const char* address, int /*after*/, emulator::Site site = {}) {
  return load_bits<kBytes>(address, site);
}

inline Chunk load_global_once(const char* address, emulator::Site site = {}) {
  return load_global(address, site);
}

inline u64 load_bits_once(const char* address, emulator::Site site = {}) {
  return load_bits<8>(address, site);
}

template <int kBytes>
auto peek_bits(const char* address, emulator::Site site = {}) {
  u64 bits = 0;
  emulator::peek_global(&bits, address, kBytes, site);
  if constexpr (kBytes == 8) {
    return bits;
  } else {
    return static_cast<u32>(bits);
  }
}

// A hint, which a GPU takes for any address.
inline void prefetch_global(const char* /*address*/) {}

inline void discard_global(char* line, emulator::Site site = {}) {
  emulator::discard_global(line, site);
}

inline u32 increment(u32* counter, u32 last = ~0U, emulator::Site site = {}) {
  return emulator::increment(counter, last, site);
}

// No other thread runs between a load and a store.
inline void add_atomically(char* address, double term, emulator::Site site = {}) {
  const double sum = bit_cast<double>(load_bits<8>(address, site)) + term;
  emulator::store_global(address, &sum, sizeof sum, site);
}

inline void raise_atomically(char* address, u32 least, emulator::Site site = {}) {
  const u32 larger = max_of(load_bits<4>(address, site), least);
  emulator::store_global(address, &larger, sizeof larger, site);
}

inline void store_global(char* address, const Chunk& chunk, emulator::Site site = {}) {
  emulator::store_global(address, &chunk, sizeof chunk, site);
}

inline void store_global(char* address, float value, emulator::Site site = {}) {
  emulator::store_global(address, &value, sizeof value, site);
}

inline void store_global(char* address, float first, float second, emulator::Site site = {}) {
  const float pair[] = {first, second};
  emulator::store_global(address, pair, sizeof pair, site);
}

inline void store_global_if(bool condition, char* address, u32 first, u32 second,
                            emulator::Site site = {}) {
  if (condition) store_global(address, as_float(first), as_float(second), site);
}

inline void store_global(char* address, u16 bits, emulator::Site site = {}) {
  emulator::store_global(address, &bits, sizeof bits, site);
}

inline void store_global(char* address, bool flag, emulator::Site site = {}) {
  emulator::store_global(address, &flag, sizeof flag, site);
}

inline Chunk load_shared(u32 address, emulator::Site site = {}) {
  Chunk chunk;
  emulator::load_shared(&chunk, address, sizeof chunk, site);
  return chunk;
}

inline void load_shared(u32 address, u32& bits, emulator::Site site = {}) {
  emulator::load_shared(&bits, address, sizeof bits, site);
}

inline void load_shared(u32 address, float& first, float& second, emulator::Site site = {}) {
  float pair[2];
  emulator::load_shared(pair, address, sizeof pair, site);
  first = pair[0];
  second = pair[1];
}

inline void store_shared(u32 address, float first, float second, emulator::Site site = {}) {
  const float pair[2] = {first, second};
  emulator::store_shared(address, pair, sizeof pair, site);
}

inline void store_shared(u32 address, const Chunk& chunk, emulator::Site site = {}) {
  emulator::store_shared(address, &chunk, sizeof chunk, site);
}

inline void store_shared(u32 address, u32 pair, emulator::Site site = {}) {
  emulator::store_shared(address, &pair, sizeof pair, site);
}

}  // namespace tileattn::device::ptx
