#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void copy_async(u32 to, const char* from, emulator::Site site = {}) {
  emulator::copy_async(to, from, true, site);
}

inline void copy_async_or_zero(u32 to, const char* from, bool exists, emulator::Site site = {}) {
  emulator::copy_async(to, from, exists, site);
}

inline void copy_once_or_zero(u32 to, const char* from, bool exists, emulator::Site site = {}) {
  emulator::copy_async(to, from, exists, site);
}

using emulator::commit_copies;

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

}  // namespace tileattn::device::ptx
