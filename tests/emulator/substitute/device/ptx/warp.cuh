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

}  // namespace tileattn::device::ptx
