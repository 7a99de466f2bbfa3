#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

using emulator::wait_for_earlier_kernels;

// Launches never overlap here.
inline void let_later_kernels_start() {}

}  // namespace tileattn::device::ptx
