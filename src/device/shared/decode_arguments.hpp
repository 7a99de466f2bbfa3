// What the kernels that decode are told at their launch.
#pragma once

#include "device/shared/element.hpp"
#include "device/shared/forward_arguments.hpp"
#include "device/shared/tile_scheduler.hpp"

namespace tileattn::device {

/// Whether the heads of a group differ in more than their queries.
constexpr bool differs_by_head(Variant variant) {
  return variant.alibi || variant.sinks || variant.bias != Bias::none || variant.mask != Mask::none;
}

struct DecodeConfig {
  static constexpr int kMostRows = 16;
  static constexpr int kStages = 3;

  [[nodiscard]] constexpr int tokens() const { return rows / heads; }
  [[nodiscard]] constexpr int keys() const { return d_head <= 64 ? 2048 / d_head : 16; }
  [[nodiscard]] constexpr int warps() const { return d_head <= 128 ? 4 : 2; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return warps() * kStages * 2 * bytes_of(element, keys() * d_head);
  }

  Element element;
  int d_head = 0;
  int rows = 0;           ///< that a warp uses: 8 or kMostRows
  int heads = 0;          ///< of a group, folded into those rows: a power of two
  bool has_fixed_splits;  ///< that follow from a unit's length alone, whatever the batch

  friend constexpr bool operator==(const DecodeConfig&, const DecodeConfig&) = default;
};

struct DecodeArguments {
  static constexpr int kCombiningThreads = 128;
  static constexpr int kSplitsAtOnce = 9;  ///< that a lane loads when it combines

  /// A row of a slot: the values in fp32, then their SoftmaxState and two floats that are not used.
  [[nodiscard]] constexpr char* row_in(int slot, int token, int head) const {
    return slots + slot * slot_bytes +
           (i64{token} * heads.value() + head) * row_bytes(problem.dim_v);
  }
  [[nodiscard]] static constexpr int row_bytes(int dim_v) { return (dim_v + 4) * kFloatBytes; }

  Tensor<const char> q, k, v;
  ForwardProblem problem;
  Divisor heads;
  Divisor unit_tokens;
  int units_per_request;    ///< at most
  Divisor partition_warps;  ///< a warp for each KV head and each tile of its group
  Divisor group_tiles;
  int partitions;
  int partitions_beside_prefill;  ///< if a forward kernel has work too
  char* tiles_taken;              ///< that kernel's counter, which this one clears

  char* splits;  ///< of each unit
  char* slots;
  i64 slot_bytes;

  // A warp combines a slice of the columns of one head, for every `combined_tokens`-th token.
  Divisor slice_lanes;  ///< a quarter of the slice's columns
  Divisor slices;
  Divisor combined_tokens;
};

}  // namespace tileattn::device
