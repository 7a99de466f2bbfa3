#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void signal(u32* count, emulator::Site site = {}) { emulator::signal(count, site); }

inline void wait_for_signals(const u32* count, u32 least, emulator::Site site = {}) {
  emulator::wait_for_signals(count, least, site);
}

}  // namespace tileattn::device::ptx
