// What Hopper's asynchronous instructions leave pending.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "substitute/instructions.hpp"

namespace emulator {

struct Thread;

struct Mbarrier {
  int arrivals_per_phase = 0;
  int missing_arrivals = 0;
  long missing_bytes = 0;
  u32 parity = 0;  ///< of the phase under way
  bool last_was_awaited = true;
  std::vector<Thread*> waiting;

  /// Copies that have been started. Each delivers its bytes, and returns how many.
  std::vector<std::function<long()>> transfers;
};

struct NamedBarrier {
  int arrived = 0;
  std::vector<Thread*> waiting;
};

/// A bulk store or addition that has not landed.
struct BulkWrite {
  char* to;
  const char* from;  ///< null once the reads have been waited for
  std::vector<char> bytes;
  bool adds;
};

/// The last store to a word of shared memory.
struct PlainStore {
  int thread = 0;
  int fences = -1;  ///< how many the thread had made before it; -1 if it was no plain store
};

/// One warp's share of a wgmma.
struct PendingWgmma {
  std::array<Wgmma, 32> lanes;
  std::vector<std::uint16_t> operands;  ///< as they were at the start
  int group;
};

struct WgmmaQueue {
  std::deque<PendingWgmma> pending;
  /// The true values of the accumulators in use, by lane 0's address. The registers hold poison.
  std::map<const float*, std::vector<float>> accumulators;
  int committed_groups = 0;
  bool fenced = false;
};

}  // namespace emulator
