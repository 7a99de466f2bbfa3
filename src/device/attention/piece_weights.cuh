// Adding up attention over several pieces of a row's keys, one piece after another. Two kernels
// share that work, so each rounding is spelled out: the bits must not depend on which did what.
#pragma once

#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// The weights of some keys add up to total * exp(peak). Values that go with this are the keys'
/// output times `total`.
struct PieceWeights {
  struct Blend {
    float of_old;
    float of_new;

    __forceinline__ float operator()(float old_value, float new_value) const {
      return ptx::fma(of_new, new_value, ptx::multiply(of_old, old_value));
    }
  };

  /// Takes in more keys, and says how to do the same with their values.
  __forceinline__ Blend add(PieceWeights more) {
    const float highest = ptx::max(peak, more.peak);
    const Blend blend{ptx::exp2((peak - highest) * kLog2e),
                      ptx::exp2((more.peak - highest) * kLog2e)};
    *this = {highest, blend(total, more.total)};
    return blend;
  }

  /// The same for keys whose peak is no higher.
  __forceinline__ Blend add_lower(PieceWeights more) {
    const Blend blend{1, ptx::exp2((more.peak - peak) * kLog2e)};
    total = blend(total, more.total);
    return blend;
  }

  [[nodiscard]] __forceinline__ float output_factor() const {
    return total == 0 ? 0 : ptx::reciprocal(total);
  }
  [[nodiscard]] __forceinline__ float lse() const { return ptx::fma(ptx::log2(total), kLn2, peak); }

  float peak = kLowestFloat;  // finite, so that pieces that saw nothing weigh 0 even if all did
  float total = 0;
};

/// The same with the values of a warp's rows.
template <class Output, int kLaneRows>
struct PieceResult {
  __forceinline__ void add(const PieceResult& more) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const auto blend = weights[i].add(more.weights[i]);
#pragma unroll
      for (int j = 0; j < Output::kLaneColumns; ++j) {
        values(i, j) = blend(values(i, j), more.values(i, j));
      }
    }
  }

  /// A sink is a key whose value is 0.
  __forceinline__ void add_sink(float sink) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) values.scale_row(i, weights[i].add({sink, 1}).of_old);
  }

  /// Makes the rows NaN, whatever is added to them.
  __forceinline__ void spoil() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) weights[i].total = as_float(kNanBits);
  }

  /// With a total of 1, the values are the output and the peak is the LSE.
  [[nodiscard]] __forceinline__ PieceResult normalised() const {
    PieceResult result = *this;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      result.values.scale_row(i, weights[i].output_factor());
      result.weights[i] = {weights[i].lse(), 1};
    }
    return result;
  }

  Output values;
  PieceWeights weights[kLaneRows];
};

}  // namespace tileattn::device
