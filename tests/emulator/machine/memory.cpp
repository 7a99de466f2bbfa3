#include "machine/memory.hpp"

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>

#include "machine/scheduler.hpp"

namespace emulator {
namespace {

std::uintptr_t number(const char* address) { return reinterpret_cast<std::uintptr_t>(address); }

/// Start to size. In falling order, so that lower_bound finds the one that may hold an address.
auto& allocations() {
  static auto& sizes = *new std::map<std::uintptr_t, std::size_t, std::greater<>>;
  return sizes;
}

}  // namespace

char* allocate_global(std::size_t size) {
  constexpr std::size_t kAlignment = 256;
  // One unit more, so that no allocation begins where another ends.
  const std::size_t padded = (size / kAlignment + 1) * kAlignment;
  auto* address = static_cast<char*>(std::aligned_alloc(kAlignment, padded));
  if (address == nullptr) return nullptr;
  std::memset(address, Block::kPoison, size);
  allocations()[number(address)] = size;
  return address;
}

bool free_global(char* address) {
  if (allocations().erase(number(address)) == 0) return false;
  std::free(address);
  return true;
}

bool is_allocated(const char* address, std::size_t size) {
  const auto below = allocations().lower_bound(number(address));
  return below != allocations().end() && number(address) - below->first + size <= below->second;
}

void check_earlier_kernels_ended(Site site) {
  if (current_thread().block->earlier_kernels_may_run) {
    fault(site, "touches global memory before its block has waited for earlier kernels");
  }
}

void check_allocated(const char* address, std::size_t size, Site site) {
  const void* printed = address;
  if (!is_allocated(address, size)) fault(site, "global address ", printed, " is out of bounds");
}

void check_global(const char* address, u32 size, Site site) {
  check_earlier_kernels_ended(site);
  const void* printed = address;
  if (number(address) % size != 0) {
    fault(site, "global address ", printed, " is not aligned to ", size, " bytes");
  }
  check_allocated(address, size, site);
}

char* checked_shared(u32 address, u32 size, Site site) {
  return checked_shared(*current_thread().block, address, size, site);
}

char* checked_shared(Block& block, u32 address, u32 size, Site site) {
  std::vector<char>& shared = block.shared;
  const long offset = long{address} - Block::kSharedBase;
  if ((offset & (size - 1)) != 0) {
    fault(site, "shared offset ", offset, " is not aligned to ", size, " bytes");
  }
  if (offset < 0 || offset + size > std::ssize(shared)) {
    fault(site, "shared offset ", offset, " is out of bounds: the block has ", shared.size(),
          " bytes");
  }
  return shared.data() + offset;
}

char* checked_bulk(const char* global, u32 shared, int bytes, Site site) {
  if (bytes <= 0 || bytes % sizeof(Chunk) != 0) fault(site, "no bulk copy has ", bytes, " bytes");
  check_global(global, sizeof(Chunk), site);
  check_allocated(global, bytes, site);
  checked_shared(shared + bytes - sizeof(Chunk), sizeof(Chunk), site);
  return checked_shared(shared, sizeof(Chunk), site);
}

}  // namespace emulator
