// A block of a bias or a mask, read straight into the layout of the scores.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/shared/forward_arguments.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// Where a warp's block of scores lies in the (batch, heads, seq_q, seq_k) that it is part of.
struct ScoreBlock {
  int batch;
  int head;
  int first_query;
  int queries;       ///< of the whole sequence
  int first_column;  ///< the first key's
  Range keys;        ///< that exist, counted from the first

  /// The block's corner, but in the row of `query`, or in the nearest one that exists.
  [[nodiscard]] __forceinline__ const char* row_of(const PerScore& operand, int query) const {
    return operand.rows.at(batch, head, clamp(query, 0, queries - 1)) +
           first_column * operand.key_stride;
  }
};

/// The lane's entries in its first kLaneRows rows, of kBytes each. Keys that do not exist get 0.
template <class Scores, int kBytes, int kLaneRows = Scores::kLaneRows>
class ScoreOperand {
 public:
  /// kOftenPartial adds a path for blocks that end past the keys, or whose rows have odd lengths.
  template <bool kOftenPartial = false>
  __forceinline__ void load(const PerScore& operand, const ScoreBlock& block) {
    const char* rows[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      rows[i] = block.row_of(operand, block.first_query + Scores::row(i));
    }
    if (Scores::column(1, 0) == 1 && operand.in_pairs && block.first_column % 2 == 0 &&
        block.keys.covers({0, Scores::kColumns})) {
      load_pairs(rows, block);
    } else if (kOftenPartial && operand.key_stride == kBytes) {
      load_singly<true>(rows, kBytes, block.keys);
    } else {
      load_singly<false>(rows, operand.key_stride, block.keys);
    }
  }

  /// The entries j and j + 1, for an even j, with the first in the low bits.
  [[nodiscard]] __forceinline__ auto pair(int i, int j) const {
    return pairs_[i % kLaneRows][j / 2];
  }

 private:
  using Pair = decltype(ptx::load_bits<2 * kBytes>(nullptr));
  static constexpr int kPairs = Scores::kLaneColumns / 2;
  static constexpr int kRowBytes = Scores::kColumns * kBytes;

  __forceinline__ void load_pairs(const char* (&rows)[kLaneRows], const ScoreBlock& block) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const char* first = rows[i] + Scores::column(0) * kBytes;
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        pairs_[i][n] = ptx::load_bits<2 * kBytes>(first + 8 * n * kBytes);
      }
    }
    // Keys are walked backwards. A quad asks for its rows' next block, a quarter each.
    if (block.first_column >= Scores::kColumns) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        ptx::prefetch_global(rows[i] - kRowBytes + lane() % 4 * (kRowBytes / 4));
      }
    }
  }

  /// A constant stride becomes the loads' immediate offsets.
  template <bool kHasConstantStride>
  __forceinline__ void load_singly(const char* (&rows)[kLaneRows], i64 key_stride, Range keys) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const char* entry = rows[i] + Scores::column(0) * key_stride;
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        const int key = Scores::column(2 * n);
        const int step = Scores::column(1, 0);
        const Pair first = keys.holds(key) ? ptx::load_bits<kBytes>(entry) : 0;
        const Pair second =
            keys.holds(key + step) ? ptx::load_bits<kBytes>(entry + step * key_stride) : 0;
        pairs_[i][n] = first | second << 8 * kBytes;
        entry += Scores::column(2, 0) * key_stride;
        if constexpr (!kHasConstantStride) entry = ptx::opaque(entry);
      }
    }
  }

  Pair pairs_[kLaneRows][kPairs];
};

}  // namespace tileattn::device
