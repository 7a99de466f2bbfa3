#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void copy_async(u32 to, const char* from, emulator::Site site = {}) {
  emulator::copy_async(to, from, sizeof(Chunk), true, site);
}

inline void copy_async_or_zero(u32 to, const char* from, bool exists, emulator::Site site = {}) {
  emulator::copy_async(to, from, sizeof(Chunk), exists, site);
}

inline void copy_once_or_zero(u32 to, const char* from, bool exists, emulator::Site site = {}) {
  emulator::copy_async(to, from, sizeof(Chunk), exists, site);
}

inline void copy_word_or_zero(u32 to, const char* from, bool exists, emulator::Site site = {}) {
  emulator::copy_async(to, from, sizeof(u32), exists, site);
}

using emulator::commit_copies;

inline void arrive_after_copies(u32 barrier, emulator::Site site = {}) {
  emulator::arrive_after_copies(barrier, site);
}

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

}  // namespace tileattn::device::ptx
