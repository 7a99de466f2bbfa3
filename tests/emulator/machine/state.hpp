// The threads, warps and blocks of a running kernel.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "machine/bank_conflicts.hpp"
#include "machine/fibre.hpp"
#include "machine/hopper_state.hpp"
#include "substitute/instructions.hpp"

namespace emulator {

struct Thread;
struct Warp;
struct Block;
struct Cluster;

/// Where threads gather for an instruction that they execute together.
struct Rendezvous {
  std::vector<Thread*> arrived;
};

struct PendingCopy {
  void land() const {
    static constexpr Chunk kZeros{};
    std::memcpy(to, from != nullptr ? static_cast<const void*>(from) : &kZeros, size);
  }

  char* to;
  const char* from;  ///< null gives zeros
  int group;
  u32 size;
};

struct Thread {
  int index = 0;
  Warp* warp = nullptr;
  Block* block = nullptr;
  Fibre fibre;
  bool exited = false;

  // While it is suspended:
  const char* waits_on = nullptr;
  Site site;
  void* operands = nullptr;

  std::deque<PendingCopy> copies;
  int committed_groups = 0;
  std::vector<BulkWrite> bulk_writes;
  std::vector<BulkWrite> uncommitted_writes;
  int fences = 0;
  bool awaits_matrices =
      false;  ///< no wgmma or stmatrix has taken what it last loaded with ldmatrix

  [[nodiscard]] int lane() const { return index % 32; }
};

struct Warp {
  std::array<Thread, 32> lanes;
  std::uint32_t runnable = 0;
  Rendezvous rendezvous;
  AccessLog accesses;
  WgmmaQueue wgmmas;
};

struct Block {
  /// Shared addresses start above 0, as on a Hopper GPU, so that a forgotten base shows.
  static constexpr u32 kSharedBase = 1024;
  /// What memory holds before it is written: a NaN in every format.
  static constexpr char kPoison = '\xff';

  int index = 0;
  int threads = 0;
  int exited_threads = 0;
  Cluster* cluster = nullptr;
  bool earlier_kernels_may_run = false;
  std::optional<u32> stale_seed;  ///< of what its peeks find meanwhile, if that is not the truth
  std::vector<Warp> warps;
  std::vector<char> shared;
  std::vector<PlainStore> plain_stores;
  Rendezvous barrier;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<u32, Mbarrier> mbarriers;
  long bank_conflicts = 0;
};

/// The blocks that are resident together: just one, in a launch without clusters.
struct Cluster {
  std::vector<Block> blocks;
  Rendezvous barrier;
  std::vector<Thread*> waiting_for_signals;
};

}  // namespace emulator
