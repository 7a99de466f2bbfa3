// Indices, barriers and exchanges between lanes.
#include <algorithm>
#include <vector>

#include "machine/cluster.hpp"
#include "machine/rendezvous.hpp"

namespace emulator {
namespace {

/// Each thread's operand is its vote, and becomes whether any voted yes.
void count_votes(const std::vector<Thread*>& threads) {
  const auto vote_of = [](Thread* thread) -> bool& {
    return *static_cast<bool*>(thread->operands);
  };
  const bool any = std::ranges::any_of(threads, vote_of);
  for (Thread* thread : threads) vote_of(thread) = any;
}

}  // namespace

int thread_index() { return current_thread().index; }
int block_index() { return current_thread().block->index; }

void sync_block(Site site) {
  Block& block = *current_thread().block;
  meet(block.barrier, block.threads, "the block's barrier", site, [] {});
}

bool any_thread(bool vote, Site site) {
  Block& block = *current_thread().block;
  current_thread().operands = &vote;
  meet(block.barrier, block.threads, "the block's barrier", site,
       [&] { count_votes(block.barrier.arrived); });
  return vote;
}

void sync_warp(Site site) {
  int nothing = 0;
  as_warp("a warp's barrier", site, nothing, [](auto /*of_lane*/) {});
}

void sync_cluster(Site site) {
  Thread& thread = current_thread();
  Cluster& cluster = *thread.block->cluster;
  for (const Thread* other : cluster.barrier.arrived) {
    if (other->warp == thread.warp && other->site.line != site.line) {
      fault(site, "comes to the cluster's barrier while lane ", other->lane(), " waits on it at ",
            describe(other->site));
    }
  }
  cluster.barrier.arrived.push_back(&thread);
  open_barrier_if_all_came(cluster);
  Scheduler::active().suspend("the cluster's barrier", site);
}

void wait_for_earlier_kernels() { current_thread().block->earlier_kernels_may_run = false; }

bool come_to_named_barrier(int id, int threads, bool waits, Site site, bool vote) {
  if (id < 1 || id > 15 || threads % 32 != 0) {
    fault(site, "no barrier ", id, " of ", threads, " threads");
  }
  sync_warp(site);  // a GPU counts whole warps
  Thread& thread = current_thread();
  NamedBarrier& barrier = thread.block->named_barriers[id];
  thread.operands = &vote;
  if (waits) barrier.waiting.push_back(&thread);
  if (++barrier.arrived == threads) {
    count_votes(barrier.waiting);
    for (Thread* waiting : barrier.waiting) Scheduler::resume(*waiting);
    barrier = {};
  }
  if (waits) Scheduler::active().suspend("a named barrier", site);
  return vote;
}

u32 shuffle(u32 value, int from_lane, Site site) {
  struct {
    u32 value;
    int from_lane;
    u32 result;
  } mine{value, from_lane, 0};
  as_warp("shfl", site, mine, [](auto of_lane) {
    for (int lane = 0; lane < 32; ++lane) {
      of_lane(lane).result = of_lane(of_lane(lane).from_lane).value;
    }
  });
  return mine.result;
}

int reduce_lanes(int own, int (*combine)(int, int), Site site) {
  as_warp("redux", site, own, [combine](auto of_lane) {
    int all = of_lane(0);
    for (int lane = 1; lane < 32; ++lane) all = combine(all, of_lane(lane));
    for (int lane = 0; lane < 32; ++lane) of_lane(lane) = all;
  });
  return own;
}

bool any_lane(bool vote, Site site) {
  as_warp("vote", site, vote, [](auto of_lane) {
    bool any = false;
    for (int lane = 0; lane < 32; ++lane) any = any || of_lane(lane);
    for (int lane = 0; lane < 32; ++lane) of_lane(lane) = any;
  });
  return vote;
}

}  // namespace emulator
