// Bulk stores and additions. The source is read at the start and must be the same at the wait, and
// global memory changes at the last moment that a GPU allows.
#include <cstring>
#include <utility>

#include "machine/async_proxy.hpp"
#include "machine/memory.hpp"
#include "machine/scheduler.hpp"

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

}  // namespace

void write_bulk(char* to, u32 from, int bytes, bool adds, Site site) {
  const char* source = checked_bulk(to, from, bytes, site);
  check_fenced(*current_thread().block, from, bytes, site);
  current_thread().bulk_writes.push_back({to, source, {source, source + bytes}, adds});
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
