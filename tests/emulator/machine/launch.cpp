#include "machine/launch.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "machine/scheduler.hpp"

namespace emulator {
namespace {

void populate(Cluster& cluster, int index, const Launch& launch, std::mt19937& random) {
  cluster.blocks = std::vector<Block>(launch.cluster_size);
  int block_index = index * launch.cluster_size;
  for (Block& block : cluster.blocks) {
    block.index = block_index++;
    block.threads = launch.threads;
    block.cluster = &cluster;
    block.earlier_kernels_may_run = launch.is_dependent;
    if (random() % 2 == 0) block.stale_seed = random();
    block.warps.resize((launch.threads + 31) / 32);
    block.shared.assign(launch.shared_bytes, Block::kPoison);
    block.plain_stores.resize(launch.shared_bytes / 4);
  }
}

void account_for(Block& block, Outcome& outcome) {
  for (const auto& [address, barrier] : block.mbarriers) {
    if (!outcome.fault && !barrier.transfers.empty()) {
      outcome.fault = "a TMA copy outlives its block";
    }
  }
  if (outcome.fault) return;
  outcome.bank_conflicts += block.bank_conflicts;
  for (Warp& warp : block.warps) outcome.bank_conflicts += warp.accesses.settle();
}

}  // namespace

Outcome run(const Launch& launch) {
  std::mt19937 random(launch.seed);
  std::vector<int> order(launch.blocks / launch.cluster_size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);

  Outcome outcome;
  for (const int index : order) {
    Cluster cluster;
    populate(cluster, index, launch, random);
    outcome.fault =
        Scheduler(cluster.blocks, launch.kernel, launch.arguments.data(), random()).run();
    for (Block& block : cluster.blocks) account_for(block, outcome);
    if (outcome.fault) break;
  }
  return outcome;
}

}  // namespace emulator
