#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void load_box(u32 to, const TensorMap& map, Corner corner, u32 barrier,
                     emulator::Site site = {}) {
  emulator::load_box(to, map, corner, barrier, site);
}

inline void multicast_box(u32 to, const TensorMap& map, Corner corner, u32 barrier,
                          emulator::Site site = {}) {
  emulator::multicast_box(to, map, corner, barrier, site);
}

inline void load_box_once(u32 to, const TensorMap& map, Corner corner, u32 barrier,
                          emulator::Site site = {}) {
  emulator::load_box(to, map, corner, barrier, site);
}

inline void store_box(const TensorMap& map, Corner corner, u32 from, emulator::Site site = {}) {
  emulator::store_box(map, corner, from, site);
}

using emulator::commit_box_stores;

inline void prefetch_box(const TensorMap& map, Corner corner, emulator::Site site = {}) {
  emulator::prefetch_box(map, corner, site);
}

inline void prefetch_map(const TensorMap& /*map*/) {}

}  // namespace tileattn::device::ptx
