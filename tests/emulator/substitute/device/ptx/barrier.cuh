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

inline void sync_cluster(emulator::Site site = {}) { emulator::sync_cluster(site); }

inline void arrive_in_block(u32 barrier, u32 rank, emulator::Site site = {}) {
  emulator::arrive_in_block(barrier, rank, site);
}

inline void signal(u32* count, emulator::Site site = {}) { emulator::signal(count, site); }

inline void wait_for_signals(const u32* count, u32 least, emulator::Site site = {}) {
  emulator::wait_for_signals(count, least, site);
}

}  // namespace tileattn::device::ptx
