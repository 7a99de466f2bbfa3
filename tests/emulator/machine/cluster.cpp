#include "machine/cluster.hpp"

#include "machine/scheduler.hpp"

namespace emulator {

Block& block_of_rank(u32 rank, Site site) {
  std::vector<Block>& blocks = current_thread().block->cluster->blocks;
  if (rank >= blocks.size()) {
    fault(site, "a cluster of ", blocks.size(), " has no block of rank ", rank);
  }
  Block& block = blocks[rank];
  if (block.exited_threads == block.threads) fault(site, "block ", block.index, " has exited");
  return block;
}

void open_barrier_if_all_came(Cluster& cluster) {
  std::vector<Thread*>& arrived = cluster.barrier.arrived;
  int running = 0;
  for (const Block& block : cluster.blocks) running += block.threads - block.exited_threads;
  if (std::ssize(arrived) < running) return;
  for (Thread* thread : arrived) Scheduler::resume(*thread);
  arrived.clear();
}

}  // namespace emulator
