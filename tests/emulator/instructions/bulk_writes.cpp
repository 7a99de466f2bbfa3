// Bulk stores and additions. The source is read at the start and must be the same at the wait, and
// global memory changes at the last moment that a GPU allows.
#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "machine/async_proxy.hpp"
#include "machine/memory.hpp"
#include "machine/scheduler.hpp"
#include "machine/tensor_map.hpp"

namespace emulator {
namespace {

void add_floats(char* to, const std::vector<char>& bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(float)) {
    float sum = 0;
    float addend = 0;
    std::memcpy(&sum, to + at, sizeof sum);
    std::memcpy(&addend, &bytes[at], sizeof addend);
    sum += addend;
    std::memcpy(to + at, &sum, sizeof sum);
  }
}

BulkWrite started_write(char* to, u32 from, int bytes, bool adds, Site site) {
  const char* source = checked_bulk(to, from, bytes, site);
  check_fenced(*current_thread().block, from, bytes, site);
  return {to, source, {source, source + bytes}, adds};
}

}  // namespace

void write_bulk(char* to, u32 from, int bytes, bool adds, Site site) {
  current_thread().bulk_writes.push_back(started_write(to, from, bytes, adds, site));
}

void store_box(const TensorMap& map, Corner corner, u32 from, Site site) {
  if (std::min({corner.column, corner.row, corner.origin, corner.head, corner.batch}) < 0)
    fault(site, "a box cannot be stored at a negative coordinate");
  const BoxParts box = parts_of_box(map, corner, site);
  if (from % (8 * box.row_bytes) != 0) fault(site, "a box is not aligned to its swizzle");
  for (const auto& [global, offset, size] : box.parts) {
    current_thread().uncommitted_writes.push_back(
        started_write(const_cast<char*>(global), from + offset, size, false, site));
  }
}

void commit_box_stores() {
  Thread& thread = current_thread();
  std::ranges::move(thread.uncommitted_writes, std::back_inserter(thread.bulk_writes));
  thread.uncommitted_writes.clear();
}

void wait_for_bulk_reads(Site site) {
  Scheduler::active().yield();  // to whoever would overwrite the source too early
  for (BulkWrite& write : current_thread().bulk_writes) {
    const char* source = std::exchange(write.from, nullptr);
    if (source != nullptr && std::memcmp(source, write.bytes.data(), write.bytes.size()) != 0) {
      fault(site, "the source of a bulk write changed before its wait");
    }
  }
}

void wait_for_bulk_writes(Site site) {
  wait_for_bulk_reads(site);
  for (const BulkWrite& write : std::exchange(current_thread().bulk_writes, {})) {
    if (write.adds) {
      add_floats(write.to, write.bytes);
    } else {
      std::memcpy(write.to, write.bytes.data(), write.bytes.size());
    }
  }
}

}  // namespace emulator
