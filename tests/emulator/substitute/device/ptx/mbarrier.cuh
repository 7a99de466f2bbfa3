#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void init_mbarrier(u32 barrier, int arrivals, emulator::Site site = {}) {
  emulator::init_mbarrier(barrier, arrivals, site);
}

inline void arrive(u32 barrier, emulator::Site site = {}) { emulator::arrive(barrier, 0, site); }

inline void arrive_if(bool condition, u32 barrier, emulator::Site site = {}) {
  if (condition) emulator::arrive(barrier, 0, site);
}

inline void arrive_expecting(u32 barrier, int bytes, emulator::Site site = {}) {
  emulator::arrive(barrier, bytes, site);
}

inline void wait_for_phase(u32 barrier, u32 parity, emulator::Site site = {}) {
  emulator::wait_for_phase(barrier, parity, site);
}

}  // namespace tileattn::device::ptx
