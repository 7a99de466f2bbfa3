#pragma once

#include "instructions.hpp"

#define TILEATTN_KERNEL(name, Kernel)                                   \
  extern "C" const emulator::EntryPoint name{                           \
      [](const void* arguments) {                                       \
        Kernel::run(*static_cast<const Kernel::Arguments*>(arguments)); \
      },                                                                \
      sizeof(Kernel::Arguments), Kernel::kThreads};

namespace tileattn::device::ptx {

using emulator::block_index;
using emulator::shared_memory;
using emulator::thread_index;

inline int thread_index_afresh() { return thread_index(); }
inline int afresh(int number) { return number; }

inline void sync_block(emulator::Site site = {}) { emulator::sync_block(site); }

inline bool any_thread(bool vote, emulator::Site site = {}) {
  return emulator::any_thread(vote, site);
}

// All callers count as being at this one line.
inline void sync_roles() { emulator::sync_block({}); }

inline constexpr bool kHasDependentLaunch = true;

using emulator::wait_for_earlier_kernels;

// Launches never overlap here.
inline void let_later_kernels_start() {}

inline void fence_between_kernels() { wait_for_earlier_kernels(); }

}  // namespace tileattn::device::ptx
