#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline constexpr bool kMayStartEarly = true;

using emulator::wait_for_earlier_kernels;

// Launches never overlap here.
inline void let_later_kernels_start() {}

inline void fence_between_kernels() { wait_for_earlier_kernels(); }

}  // namespace tileattn::device::ptx
