// A GPU is limited by power, so whatever runs next inherits the last one's clock. Contenders are
// therefore timed in short bursts, each after a rest, in an order that rotates over the rounds.
#pragma once

#include <functional>
#include <limits>
#include <span>
#include <vector>

namespace tileattn {

/// Runs a contender that many times, and returns the seconds of one run.
using Burst = std::function<double(int runs)>;

struct TimingOptions {
  /// One that takes this many times as long as the best so far is skipped in later rounds.
  double hopeless_ratio = std::numeric_limits<double>::infinity();

  /// Called after each burst. It may throw to stop the timing.
  std::function<void(int done, int total)> progress = nullptr;
};

/// Each contender's median over the rounds.
std::vector<double> median_seconds(std::span<const Burst> contenders,
                                   const TimingOptions& options = {});

}  // namespace tileattn
