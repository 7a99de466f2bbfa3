#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void sync_cluster(emulator::Site site = {}) { emulator::sync_cluster(site); }

inline void arrive_in_block(u32 barrier, u32 rank, emulator::Site site = {}) {
  emulator::arrive_in_block(barrier, rank, site);
}

}  // namespace tileattn::device::ptx
