#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void load_bulk(u32 to, const char* from, int bytes, u32 barrier, emulator::Site site = {}) {
  emulator::load_bulk(to, from, bytes, barrier, site);
}

inline void store_bulk(char* to, u32 from, int bytes, emulator::Site site = {}) {
  emulator::write_bulk(to, from, bytes, false, site);
}

inline void add_bulk(char* to, u32 from, int bytes, emulator::Site site = {}) {
  emulator::write_bulk(to, from, bytes, true, site);
}

inline void wait_for_bulk_reads(emulator::Site site = {}) { emulator::wait_for_bulk_reads(site); }
inline void wait_for_bulk_writes(emulator::Site site = {}) { emulator::wait_for_bulk_writes(site); }

using emulator::fence_shared_for_async;

inline void fence_global_for_async() {}

}  // namespace tileattn::device::ptx
