#pragma once

#include "device/shared/forward_arguments.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// Replaces each score with tanh(score * softcap.factor).
///
/// The tanh instruction shares its slow unit with the softmax's exponentials. So some columns go
/// through a polynomial instead, which is as exact while they are well below the cap.
template <class Scores>
__forceinline__ void cap(Scores& scores, const Softcap& softcap) {
#ifndef EIGHTHS
#define EIGHTHS 0
#endif
  constexpr int kShared = Scores::kLaneColumns * EIGHTHS / 8;
  const auto map = [&](int first, int end, auto f) {
#pragma unroll
    for (int j = first; j < end; ++j) {
#pragma unroll
      for (int i = 0; i < Scores::kLaneRows; ++i) scores(i, j) = f(scores(i, j));
    }
  };
  const auto tanh = [&](float score) { return ptx::tanh(score * softcap.factor); };
  float largest = 0;
  map(0, kShared, [&](float score) {
    largest = ptx::max(largest, ptx::abs(score));
    return score;
  });
  if (kShared > 0 && ptx::any_lane(largest > softcap.polynomial_reach)) [[unlikely]] {
    map(0, kShared, tanh);
  } else {
    map(0, kShared, [&](float score) {
      const float square = score * score;
      const auto& [first, third, fifth] = softcap.polynomial;
      return score * ptx::fma(ptx::fma(fifth, square, third), square, first);
    });
  }
  map(kShared, Scores::kLaneColumns, tanh);
}

}  // namespace tileattn::device
