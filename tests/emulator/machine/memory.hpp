// The GPU's memory, and the checks on each access.
#pragma once

#include <cstddef>
#include <mutex>

#include "substitute/instructions.hpp"

namespace emulator {

struct Block;

/// Held by whoever uses the GPU, which does one thing at a time.
inline std::mutex gpu_mutex;

/// Poisoned, and aligned as a GPU's allocations are. Null if there is no room.
char* allocate_global(std::size_t size);

/// False if that is not the start of an allocation.
bool free_global(char* address);

bool is_allocated(const char* address, std::size_t size);

/// Faults while the kernel before this one may still be running.
void check_earlier_kernels_ended(Site site);

void check_allocated(const char* address, std::size_t size, Site site);

/// These fault unless the access is in bounds and aligned to its size.
void check_global(const char* address, u32 size, Site site);
char* checked_shared(u32 address, u32 size, Site site);
char* checked_shared(Block& block, u32 address, u32 size, Site site);

/// The same for both ends of a bulk copy, which is made of whole chunks. Returns the shared one.
char* checked_bulk(const char* global, u32 shared, int bytes, Site site);

}  // namespace emulator
