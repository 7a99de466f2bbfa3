#pragma once

#include "instructions.hpp"

namespace tileattn::device::ptx {

inline void fence_wgmma(emulator::Site site = {}) { emulator::fence_wgmma(site); }
inline void commit_wgmma(emulator::Site site = {}) { emulator::commit_wgmma(site); }

template <int kPending>
void wait_for_wgmma(emulator::Site site = {}) {
  emulator::wait_for_wgmma(kPending, site);
}

// The emulator reaches the registers through pointers, which already binds the compiler.
inline void pin(float& /*value*/) {}
inline void pin(u32& /*value*/) {}

inline void wait_no_sooner_than(float /*sum*/) {}
inline float after_wait_for(float /*result*/, float value, float /*sum*/) { return value; }

template <Element kElement, bool kAAcross = false, bool kBAcross = false, int kFragments>
void wgmma(float (&c)[kFragments][4], u64 a, u64 b, int add, emulator::Site site = {}) {
  emulator::wgmma({kElement, 8 * kFragments, c[0], nullptr, a, b, kAAcross, !kBAcross, add != 0},
                  site);
}

template <Element kElement, bool kHoldsTranspose, int kFragments>
void wgmma(float (&c)[kFragments][4], const u32 (&a)[4], u64 b, int add, emulator::Site site = {}) {
  emulator::wgmma({kElement, 8 * kFragments, c[0], a, 0, b, false, kHoldsTranspose, add != 0},
                  site);
}

}  // namespace tileattn::device::ptx
