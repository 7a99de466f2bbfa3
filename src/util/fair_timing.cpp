#include "util/fair_timing.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

namespace tileattn {
namespace {

constexpr int kRounds = 3;
constexpr double kBurstSeconds = 0.015;
constexpr auto kRest = std::chrono::milliseconds(150);

double after_a_rest(const Burst& contender) {
  std::this_thread::sleep_for(kRest);
  const double estimate = contender(1);  // also wakes the GPU
  return contender(static_cast<int>(std::clamp(kBurstSeconds / estimate, 2.0, 1e4)));
}

}  // namespace

std::vector<double> median_seconds(std::span<const Burst> contenders,
                                   const TimingOptions& options) {
  const auto count = static_cast<int>(contenders.size());
  std::vector<std::vector<double>> timings(count);
  double best = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    for (int step = 0; step < count; ++step) {
      const int index = (step + round) % count;
      std::vector<double>& own = timings[index];
      if (own.empty() || !(std::ranges::min(own) > options.hopeless_ratio * best)) {
        best = std::min(best, own.emplace_back(after_a_rest(contenders[index])));
      }
      if (options.progress) options.progress(round * count + step + 1, kRounds * count);
    }
  }

  std::vector<double> medians;
  for (std::vector<double>& own : timings) {
    std::ranges::sort(own);
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

}  // namespace tileattn
