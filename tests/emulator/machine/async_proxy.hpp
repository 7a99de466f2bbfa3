// wgmma and bulk copies reach shared memory by a path of their own, on which a plain store shows
// only once its thread has fenced.
#pragma once

#include "machine/state.hpp"

namespace emulator {

// All take a range of shared memory that has been checked, and is made of whole words.

void note_plain_store(u32 address, u32 size);
void note_async_store(Block& block, u32 address, u32 size);

/// Faults if any of it was last written by a plain store that no fence has followed.
void check_fenced(Block& block, u32 address, u32 size, Site site);

}  // namespace emulator
