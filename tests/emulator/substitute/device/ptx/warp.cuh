#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void sync_warp(emulator::Site site = {}) { emulator::sync_warp(site); }

inline float shuffle_xor(float value, int lane_bits, emulator::Site site = {}) {
  const int from_lane = (emulator::thread_index() ^ lane_bits) % 32;
  return __builtin_bit_cast(float,
                            emulator::shuffle(__builtin_bit_cast(u32, value), from_lane, site));
}

inline unsigned broadcast(unsigned value, int from_lane = 0, emulator::Site site = {}) {
  return emulator::shuffle(value, from_lane, site);
}

inline bool any_lane(bool vote, emulator::Site site = {}) { return emulator::any_lane(vote, site); }

inline int sum_of_lanes(int own, emulator::Site site = {}) {
  const auto wrapping_sum = [](int a, int b) { return static_cast<int>(0U + a + b); };
  return emulator::reduce_lanes(own, wrapping_sum, site);
}

inline int min_of_lanes(int own, emulator::Site site = {}) {
  return emulator::reduce_lanes(own, [](int a, int b) { return a < b ? a : b; }, site);
}

inline int max_of_lanes(int own, emulator::Site site = {}) {
  return emulator::reduce_lanes(own, [](int a, int b) { return a < b ? b : a; }, site);
}

inline void sync_named(int id, int threads, emulator::Site site = {}) {
  emulator::come_to_named_barrier(id, threads, true, site);
}

inline bool any_named(int id, int threads, bool vote, emulator::Site site = {}) {
  return emulator::come_to_named_barrier(id, threads, true, site, vote);
}

inline void arrive_named(int id, int threads, emulator::Site site = {}) {
  emulator::come_to_named_barrier(id, threads, false, site);
}

// The host has no registers to share out, but the whole warp must still come.
template <int kRegisters>
void shrink_registers_to(emulator::Site site = {}) {
  emulator::sync_warp(site);
}

template <int kRegisters>
void grow_registers_to(emulator::Site site = {}) {
  emulator::sync_warp(site);
}

}  // namespace tileattn::device::ptx
