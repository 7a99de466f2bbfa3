// What the blocks of a cluster know of each other.
#pragma once

#include "machine/state.hpp"

namespace emulator {

/// Of the current thread's cluster. Faults if there is no such block, or no longer.
Block& block_of_rank(u32 rank, Site site);

/// The cluster's barrier does not wait for threads that have exited, so an exit can open it too.
void open_barrier_if_all_came(Cluster& cluster);

}  // namespace emulator
