// How the decode kernel and the Hopper forward kernel divide the SMs in a mixed batch.
//
// Decoding is bound by memory and prefill by arithmetic, so they run side by side, each on so many
// SMs that they end together. Both kernels work that out from the lengths.
#pragma once

#include "device/shared/forward_arguments.hpp"
#include "device/tile/warp.cuh"

namespace tileattn::device {

/// The fractions of the SMs. If one kernel has little to do, both have all, one after the other.
struct SmFractions {
  float decode = 1;
  float prefill = 1;
};

/// The time of a lane's requests on one SM, in units of one score of prefill.
template <Variant kVariant>
class MixedLoad {
 public:
  __forceinline__ void add(const ForwardProblem& problem, const Sequence& request) {
    if (request.queries == 0) return;
    const Range seen = request.seen_by<kVariant>(request.queries / 2);
    const float keys = static_cast<float>(max_of(seen.end - seen.begin, 0)) + kStartingKeys;
    if (request.queries <= problem.pages.most_decoded) {
      decode_ += kRowsOfDecode * keys;
    } else {
      const float rows = static_cast<float>(request.queries) * problem.group.value();
      prefill_ += max_of(rows, kRowsOfDecode) * keys;
    }
  }

  /// For a whole warp.
  [[nodiscard]] __forceinline__ SmFractions fractions() const {
    const float decode = sum_of_lanes<32>(decode_);
    const float even = decode * ptx::reciprocal(decode + sum_of_lanes<32>(prefill_));
    if (!(kLeastOfDecode < even && even < 1 - kLeastOfPrefill)) return {};
    // Coarse steps make room for whole partitions of the decode kernel.
    const float own = min_of(static_cast<float>(static_cast<int>(16 * even) + 1) / 16, kSaturating);
    return {own, 1 - own};
  }

 private:
  static constexpr float kRowsOfDecode = 140;  // of prefill, that take as long over a key
  static constexpr float kStartingKeys = 100;
  static constexpr float kLeastOfDecode = 0.05F;
  static constexpr float kLeastOfPrefill = 0.15F;
  static constexpr float kSaturating = 0.5F;  // more SMs read no faster, and slow the prefill

  float decode_ = 0;
  float prefill_ = 0;
};

}  // namespace tileattn::device
