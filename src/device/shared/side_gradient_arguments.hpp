// What the small kernels that end a backward pass are told at their launch. Strides count bytes.
#pragma once

#include "device/shared/backward_arguments.hpp"

namespace tileattn::device {

struct FinishKeyGradientsArguments {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 32;

  BackwardProblem problem;
  Tensor<char> d_k, d_v;
  int splits;  ///< 0 in a call without queries
  TileOrder order;
};

struct SinkGradientArguments {
  static constexpr int kThreads = 1024;
  static constexpr int kSharedBytes = kThreads / 32 * sizeof(float);

  StatsTable stats;
  int batch_size;  ///< a packed batch is one, and a call without queries has none
  char* gradient;
  i64 stride;
  bool is_fp32;  ///< or else like q
};

/// An axis of the scores, in sequences, heads or tiles.
struct BiasAxis {
  /// How many blocks share it.
  [[nodiscard]] constexpr int splits() const { return is_summed() ? 1 : size; }
  [[nodiscard]] constexpr Range split(int index) const {
    return is_summed() ? Range{0, size} : Range{index, index + 1};
  }
  [[nodiscard]] constexpr bool is_summed() const { return stride == 0; }

  int size;
  i64 stride;  ///< between the gradient's entries
};

struct BiasGradientArguments {
  static constexpr int kThreads = 128;
  static constexpr int kTile = 64;  ///< queries, keys, and columns of a head at a time
  static constexpr int kSharedBytes = 4 * kTile * kTile * 2;

  BackwardProblem problem;
  BiasAxis batch_size, heads, queries, keys;
  char* gradient;
  bool is_fp32;  ///< or else like q
};

}  // namespace tileattn::device
