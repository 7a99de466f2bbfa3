// What the kernels that decode are told at their launch.
#pragma once

#include "device/shared/element.hpp"
#include "device/shared/forward_arguments.hpp"
#include "device/shared/invariance.hpp"
#include "device/shared/tile_scheduler.hpp"

namespace tileattn::device {

/// Whether the heads of a group differ in more than their queries.
constexpr bool differs_by_head(Variant variant) {
  return variant.scores_differ_by_head() || variant.sinks;
}

struct DecodeSchedule {
  /// A work tile has a whole block, whose warps divide the keys and then merge. Otherwise it has
  /// tile_warps().
  bool divides_keys = false;
  /// A work tile takes all keys of its request, so no combine kernel follows. Otherwise it takes
  /// those of a stream-K partition.
  bool is_unsplit = false;
  /// It brings its first keys into the L2 while earlier kernels still run.
  bool prefetches = true;
  /// A block whose warps divide the keys has one warp fewer.
  bool is_thin = false;
};

struct DecodeConfig {
  static constexpr int kWarpRows = 16;
  static constexpr int kMostRows = 64;
  static constexpr int kStages = 3;

  [[nodiscard]] constexpr int tokens() const { return rows / heads; }
  [[nodiscard]] constexpr bool is_invariant() const { return ring > 0; }

  /// Of K and V in shared memory.
  [[nodiscard]] constexpr Element staged() const {
    return keeps_fp8 != 0 ? Element::e4m3 : element;
  }

  /// The warps that divide a work tile's rows.
  [[nodiscard]] constexpr int row_warps() const { return ceil_div(rows, kWarpRows); }
  /// Those that have the same rows. They divide the keys of Q Kᵀ and the columns of P V.
  [[nodiscard]] constexpr int column_warps() const {
    return is_invariant() ? min_of(4 / row_warps(), d_head % 64 == 0 ? 4 : 2) : 1;
  }
  /// A wider merge of segments stays in local memory, and leaves the loop its registers.
  [[nodiscard]] constexpr bool merges_in_registers() const { return d_head / column_warps() <= 64; }
  /// They all share the tile's keys and values.
  [[nodiscard]] constexpr int tile_warps() const { return row_warps() * column_warps(); }

  /// Of a step.
  [[nodiscard]] constexpr int keys() const {
    if (is_invariant()) return invariant_block_keys(d_head);
    if (tile_warps() > 1) return kPageRun * tile_warps();
    return clamp(2048 / d_head / kPageRun * (keeps_fp8 != 0 && d_head <= 64 ? 2 : 1), 1, 4) *
           kPageRun;
  }
  [[nodiscard]] constexpr int warps() const {
    return tile_warps() > 1 ? tile_warps() : key_bytes() <= 4096 ? 4 : 2;
  }
  [[nodiscard]] constexpr int threads() const { return 32 * (warps() + loaders); }
  [[nodiscard]] constexpr bool can_divide_keys() const { return tile_warps() == 1; }

  /// Of a step's K, and of the scores that column warps exchange.
  [[nodiscard]] constexpr int key_bytes() const { return bytes_of(staged(), keys() * d_head); }
  [[nodiscard]] constexpr int score_bytes() const {
    return column_warps() > 1 ? rows * keys() * kFloatBytes : 0;
  }
  [[nodiscard]] constexpr int tile_bytes() const {
    return (is_invariant() ? ring : 2 * kStages) * key_bytes() + score_bytes();
  }
  [[nodiscard]] constexpr int shared_bytes() const { return warps() / tile_warps() * tile_bytes(); }

  Element element;
  int d_head = 0;
  int rows = 0;       ///< of a work tile: 8, 16, 32 or 64
  int heads = 0;      ///< of a group, folded into those rows: a power of two
  int ring = 0;       ///< the blocks of K or V that shared memory holds, if it is batch-invariant
  int loaders = 0;    ///< further warps that fill the ring: none, or as many as warps()
  int keeps_fp8 = 0;  ///< 1 if e4m3 is widened in registers; otherwise it is widened in its stage

  friend constexpr bool operator==(const DecodeConfig&, const DecodeConfig&) = default;
};

struct DecodeArguments {
  static constexpr int kAmpleSteps = 6;
  static constexpr int kCombiningThreads = 128;
  static constexpr int kSplitsAtOnce = 9;  ///< that a lane loads when it combines

  [[nodiscard]] constexpr char* row_in(int slot, int token, int head) const {
    return slots + slot * slot_bytes +
           (i64{token} * heads.value() + head) * split_row_bytes(problem.dim_v);
  }

  /// The ordinal of a request's first unit. Some ordinals belong to no unit.
  [[nodiscard]] constexpr int first_unit(int request, int first_row) const {
    return takes_any_length ? request + unit_tokens.divide(first_row).quotient
                            : request * units_per_request;
  }

  Tensor<const char> q, k, v;
  ForwardProblem problem;
  DecodeSchedule schedule;
  Divisor heads;
  Divisor unit_tokens;
  int units_per_request;    ///< at most
  bool takes_any_length;    ///< the batch is packed, and no forward kernel runs
  Divisor partition_ranks;  ///< its warps or blocks, for each KV head and each tile of its group
  Divisor group_tiles;
  int resident_blocks;  ///< that the GPU holds at once
  int partitions;
  int partitions_of_few_steps;  ///< if each would have fewer than kAmpleSteps
  bool shares_gpu;              ///< with a forward kernel, as their MixedLoad says

  char* splits;  ///< of each unit
  char* slots;
  i64 slot_bytes;
  int unit_slots;  ///< of a batch-invariant unit that is split: one for each segment

  // A warp combines a slice of the columns of one head, for every `combined_tokens`-th token.
  int slice_lanes_log2;  ///< each lane has four of the slice's columns
  Divisor slices;
  Divisor combined_tokens;
  PageCheck check;
};

}  // namespace tileattn::device
