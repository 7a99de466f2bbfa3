// mbarriers, and the TMA and bulk copies that report to them.
#include <cstring>
#include <utility>

#include "machine/async_proxy.hpp"
#include "machine/cluster.hpp"
#include "machine/memory.hpp"
#include "machine/scheduler.hpp"
#include "machine/tensor_map.hpp"

namespace emulator {
namespace {

Mbarrier& mbarrier_at(Block& block, u32 address, Site site) {
  const auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end()) {
    fault(site, "block ", block.index, " has not initialised an mbarrier at ", address);
  }
  return found->second;
}

/// Bytes are delivered only once somebody is waiting for them and for nothing else.
void make_progress(Mbarrier& barrier) {
  if (barrier.missing_arrivals > 0) return;
  if (!barrier.waiting.empty()) {
    for (const auto& transfer : barrier.transfers) barrier.missing_bytes -= transfer();
    barrier.transfers.clear();
  }
  if (barrier.missing_bytes != 0) return;
  barrier.parity ^= 1;
  barrier.last_was_awaited = !barrier.waiting.empty();
  barrier.missing_arrivals = barrier.arrivals_per_phase;
  for (Thread* thread : barrier.waiting) Scheduler::resume(*thread);
  barrier.waiting.clear();
}

void arrive_in(Block& block, u32 barrier, int bytes, Site site) {
  if (current_thread().awaits_matrices) fault(site, "the arrival may overtake an ldmatrix");
  Mbarrier& state = mbarrier_at(block, barrier, site);
  if (!state.last_was_awaited)
    fault(site, "nobody waited for the last phase of mbarrier ", barrier);
  if (state.missing_arrivals-- == 0) fault(site, "one arrival too many at mbarrier ", barrier);
  state.missing_bytes += bytes;
  make_progress(state);
}

/// The copy may start before the block has announced its bytes.
void start_copy(const std::vector<char>& bytes, Block& block, u32 to, u32 barrier, Site site) {
  checked_shared(block, to + bytes.size() - 16, 16, site);
  char* const destination = checked_shared(block, to, 16, site);
  std::memset(destination, Block::kPoison, bytes.size());
  note_async_store(block, to, bytes.size());

  Mbarrier& state = mbarrier_at(block, barrier, site);
  state.transfers.emplace_back([destination, bytes] {
    std::memcpy(destination, bytes.data(), bytes.size());
    return std::ssize(bytes);
  });
  make_progress(state);
}

void start_copy(const Box& box, Block& block, u32 to, u32 barrier, Site site) {
  check_earlier_kernels_ended(site);
  if (to % (8 * box.row_bytes) != 0) fault(site, "the box does not begin a swizzle pattern");
  checked_shared(block, to + box.bytes.size() - 16, 16, site);
  check_fenced(block, to, box.bytes.size(), site);
  start_copy(box.bytes, block, to, barrier, site);
}

}  // namespace

void init_mbarrier(u32 barrier, int arrivals, Site site) {
  checked_shared(barrier, 8, site);
  Mbarrier& fresh = current_thread().block->mbarriers[barrier] = {};
  fresh.arrivals_per_phase = fresh.missing_arrivals = arrivals;
}

void arrive(u32 barrier, int bytes, Site site) {
  arrive_in(*current_thread().block, barrier, bytes, site);
}

void arrive_after_copies(u32 barrier, Site site) {
  Block& block = *current_thread().block;
  mbarrier_at(block, barrier, site)
      .transfers.emplace_back([&block, copies = std::exchange(current_thread().copies, {})] {
        for (const PendingCopy& copy : copies) {
          copy.land();
          note_async_store(block, Block::kSharedBase + (copy.to - block.shared.data()), copy.size);
        }
        return 1L;
      });
  arrive_in(block, barrier, 1, site);
}

void arrive_in_block(u32 barrier, u32 rank, Site site) {
  arrive_in(block_of_rank(rank, site), barrier, 0, site);
}

void wait_for_phase(u32 barrier, u32 parity, Site site) {
  Mbarrier& state = mbarrier_at(*current_thread().block, barrier, site);
  // Asked again after waking, as a GPU does: a thread that is two phases behind waits for ever.
  while (state.parity == parity) {
    state.waiting.push_back(&current_thread());
    make_progress(state);
    Scheduler::active().suspend("an mbarrier", site);
  }
  state.last_was_awaited = true;
}

void load_box(u32 to, const TensorMap& map, Corner corner, u32 barrier, Site site) {
  start_copy(read_box(map, corner, site), *current_thread().block, to, barrier, site);
}

void multicast_box(u32 to, const TensorMap& map, Corner corner, u32 barrier, Site site) {
  const Box box = read_box(map, corner, site);
  for (const u32 rank : {0, 1}) start_copy(box, block_of_rank(rank, site), to, barrier, site);
}

// The L2 is coherent, so this may come before the wait for earlier kernels.
void prefetch_box(const TensorMap& map, Corner corner, Site site) { read_box(map, corner, site); }

void load_bulk(u32 to, const char* from, int bytes, u32 barrier, Site site) {
  checked_bulk(from, to, bytes, site);
  start_copy(std::vector(from, from + bytes), *current_thread().block, to, barrier, site);
}

}  // namespace emulator
