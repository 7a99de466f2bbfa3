// Which probabilities dropout keeps. That is a pure function of the seed and the position, so every
// back end, tile shape and direction draws the same mask.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// The random numbers of one head of one sequence.
class DropoutDraws {
 public:
  DropoutDraws() = default;

  constexpr DropoutDraws(u64 seed, u32 batch, u32 head) {
    const u64 key = scrambled(scrambled(seed) + (u64{batch} << 32 | head));
    first_ = static_cast<u32>(key);
    second_ = static_cast<u32>(key >> 32);
  }

  /// Rounds in the manner of Philox (Salmon et al., 2011). The first needs only the query, and
  /// each of the others is two instructions.
  [[nodiscard]] constexpr u32 operator()(u32 query, u32 key) const {
    u32 left = query + first_;
    u32 right = key;
    for (u32 round = 0; round < kRounds; ++round) {
      const u64 product = u64{left} * 0xD256D193;
      left = static_cast<u32>(product >> 32) ^ right ^ (second_ + round * 0x9E3779B9);
      right = static_cast<u32>(product);
    }
    return left;
  }

 private:
  static constexpr u32 kRounds = 6;

  /// SplitMix64's step.
  static constexpr u64 scrambled(u64 bits) {
    bits += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  u32 first_;
  u32 second_;
};

struct DropoutRate {
  static constexpr DropoutRate of(double probability) {
    return {static_cast<u32>(min_of(probability * 0x1p32, 0x1p32 - 1)),
            probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0};
  }

  [[nodiscard]] constexpr bool keeps(u32 draw) const { return draw >= threshold; }

  u32 threshold;
  float gain;  ///< of the probabilities that are kept
};

}  // namespace tileattn::device
