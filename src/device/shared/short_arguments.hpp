// The sizes of the kernels for short sequences, and what they are told at their launch.
#pragma once

#include "device/shared/backward_arguments.hpp"
#include "device/shared/occupancy.hpp"
#include "device/shared/swizzle.hpp"

namespace tileattn::device {

/// How many of a bias, a mask and dropout take about a register for each pair of scores.
constexpr int score_operands(Variant variant) {
  return (variant.bias == Bias::none ? 0 : 1) + (variant.mask == Mask::none ? 0 : 1) +
         (variant.dropout ? 1 : 0);
}

struct ShortConfig {
  static constexpr int kMostKeys = 64;
  static constexpr int kLargestHeadDim = 128;
  static constexpr int kStep = 16;  ///< the queries of a step; `keys` is a multiple of it too
  static constexpr int kQueryStages = 2;

  [[nodiscard]] constexpr int warp_bytes() const {
    return bytes_of(element, (2 * keys + kQueryStages * kStep) * d_head);
  }

  /// Large tiles go in small blocks, which leave less of an SM's shared memory unused.
  [[nodiscard]] constexpr int warps() const {
    return warp_bytes() <= 12 * 1024 ? 4 : warp_bytes() <= 24 * 1024 ? 2 : 1;
  }
  [[nodiscard]] constexpr int shared_bytes() const { return warps() * warp_bytes(); }

  /// How many blocks fit the shared memory of an SM.
  [[nodiscard]] constexpr int blocks_in(int shared_bytes_per_sm) const {
    return blocks_in_shared(shared_bytes_per_sm, shared_bytes());
  }

  Element element;
  int d_head = 0;
  int keys = 0;  ///< of the one block that holds all keys of a sequence
};

struct ShortForwardArguments {
  Tensor<const char> q, k, v;
  ForwardProblem problem;
  Divisor heads;
  Divisor parts;  ///< of a head's queries
  int part_queries;
  int warps;  ///< that have work: one for each part
};

struct ShortBackwardConfig {
  static constexpr int kRowStageBytes = 32 * (sizeof(RowSum) + kFloatBytes);  ///< of a warp

  [[nodiscard]] constexpr int warps() const { return keys / ShortConfig::kStep; }

  /// Two stages of four tiles, P and dS, and each warp's panel of staging and row statistics.
  [[nodiscard]] constexpr int shared_bytes() const {
    return bytes_of(element, keys * (8 * d_head + 2 * keys + panel_columns(element, d_head))) +
           warps() * kRowStageBytes;
  }

  /// How many blocks an SM holds. The compiler must leave registers for that many.
  [[nodiscard]] constexpr int blocks_in(int shared_bytes_per_sm, Variant variant) const {
    constexpr int kOtherRegisters = 56;
    const int operands =
        score_operands(variant) + (variant.bias == Bias::fp32 ? 1 : 0) + (variant.softcap ? 2 : 0);
    // S and dP, and dK and dV. With keeps_bias they take turns, beside the sum of d_bias.
    const int sums = keeps_bias ? max_of(keys, d_head) + keys / 2 : keys + d_head;
    const int registers = sums + operands * keys / 4 + kOtherRegisters;
    return min_of(blocks_in_registers(warps(), registers),
                  blocks_in_shared(shared_bytes_per_sm, shared_bytes()));
  }

  Element element;
  int d_head = 0;
  int keys = 0;  ///< of the one block that holds all keys, and the queries of a step
  /// Each sequence is one step, and all have the same bias. It stays in registers, and so does the
  /// sum of its gradient.
  bool keeps_bias = false;
};

struct ShortBackwardArguments {
  BackwardProblem problem;    ///< without splits or a table of RowStats
  Tensor<const char> d_lse;   ///< the data of this and the next two is null when there is none
  BroadcastGradient d_bias;   ///< with keeps_bias, its batch axis counts the splits
  BroadcastGradient d_sinks;  ///< its rows are a term for each 16 queries
  Divisor kv_heads;
  int splits;  ///< of the batch: a block takes every so many sequences
};

}  // namespace tileattn::device
