#include "machine/async_proxy.hpp"

#include <algorithm>
#include <span>

#include "machine/scheduler.hpp"

namespace emulator {
namespace {

std::span<PlainStore> stores_to(Block& block, u32 address, u32 size) {
  return std::span(block.plain_stores).subspan((address - Block::kSharedBase) / 4, size / 4);
}

}  // namespace

void note_plain_store(u32 address, u32 size) {
  const Thread& thread = current_thread();
  std::ranges::fill(stores_to(*thread.block, address, size),
                    PlainStore{thread.index, thread.fences});
}

void note_async_store(Block& block, u32 address, u32 size) {
  std::ranges::fill(stores_to(block, address, size), PlainStore{});
}

void check_fenced(Block& block, u32 address, u32 size, Site site) {
  for (const auto [thread, fences] : stores_to(block, address, size)) {
    if (fences >= 0 && fences == block.warps[thread / 32].lanes[thread % 32].fences) {
      fault(site, "uses shared memory that thread ", thread,
            " has written without a fence_shared_for_async after it");
    }
  }
}

void fence_shared_for_async() { ++current_thread().fences; }

}  // namespace emulator
