// Loads, stores and asynchronous copies.
#include <cstring>
#include <random>

#include "machine/async_proxy.hpp"
#include "machine/memory.hpp"
#include "machine/scheduler.hpp"

namespace emulator {
namespace {

char* access_shared(u32 address, u32 size, Site site) {
  const Thread& thread = current_thread();
  thread.warp->accesses.record(thread.lane(), address, size);
  return checked_shared(address, size, site);
}

}  // namespace

u32 shared_memory() { return Block::kSharedBase; }

void peek_global(void* to, const char* address, u32 size, Site site) {
  check_allocated(address, size, site);
  u64 bits = 0;
  std::memcpy(&bits, address, size);
  const Block& block = *current_thread().block;
  if (block.earlier_kernels_may_run && block.stale_seed) {
    // Half of the numbers are off, in few bits or in many. The address would differ between runs.
    std::mt19937_64 random(*block.stale_seed ^ bits);
    const u64 width = random() % 64;
    if (random() % 2 == 0) bits ^= random() >> (width < 32 ? width : 56 + width % 8);
  }
  std::memcpy(to, &bits, size);
}

void load_global(void* to, const char* address, u32 size, Site site) {
  check_global(address, size, site);
  std::memcpy(to, address, size);
}

void store_global(char* address, const void* from, u32 size, Site site) {
  check_global(address, size, site);
  std::memcpy(address, from, size);
}

void discard_global(char* line, Site site) {
  constexpr u32 kLineBytes = 128;
  check_global(line, kLineBytes, site);
  std::memset(line, Block::kPoison, kLineBytes);
}

u32 increment(u32* counter, u32 last, Site site) {
  check_global(reinterpret_cast<const char*>(counter), sizeof *counter, site);
  const u32 before = *counter;
  *counter = before >= last ? 0 : before + 1;
  return before;
}

void load_shared(void* to, u32 address, u32 size, Site site) {
  std::memcpy(to, access_shared(address, size, site), size);
}

void store_shared(u32 address, const void* from, u32 size, Site site) {
  std::memcpy(access_shared(address, size, site), from, size);
  note_plain_store(address, size);
}

// On a GPU the bytes land at any moment between the copy and its wait. Here the old ones are gone
// at the first of those moments and the new ones come at the last, so both kinds of race show.
void copy_async(u32 to, const char* from, u32 size, bool exists, Site site) {
  if (exists) check_global(from, size, site);
  char* destination = access_shared(to, size, site);
  std::memset(destination, Block::kPoison, size);
  Thread& thread = current_thread();
  thread.copies.push_back({destination, exists ? from : nullptr, thread.committed_groups, size});
}

void commit_copies() { ++current_thread().committed_groups; }

void wait_for_copies(int pending_groups) {
  Thread& thread = current_thread();
  auto& copies = thread.copies;
  while (!copies.empty() && copies.front().group < thread.committed_groups - pending_groups) {
    copies.front().land();
    copies.pop_front();
  }
}

}  // namespace emulator
