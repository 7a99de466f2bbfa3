// What the backward kernels are told at their launch. Strides count bytes.
#pragma once

#include "device/shared/element.hpp"
#include "device/shared/forward_arguments.hpp"

namespace tileattn::device {

/// The template argument of every backward kernel. Each uses the fields that mean something to it.
struct BackwardConfig {
  Element element;
  int d_head = 0;
  int B_r = 0;  ///< queries of a tile or of a step
  int B_c = 0;  ///< keys
  int warps = 0;
  int stages = 0;
  int v_stages = 0;   ///< where V has its own
  int warp_rows = 0;  ///< of the tile that a block keeps

  friend constexpr bool operator==(const BackwardConfig&, const BackwardConfig&) = default;
};

/// What is known of 64 queries before their keys are visited. A row that does not exist, or whose
/// LSE is -inf, has a shift of -inf and a delta of 0.
struct RowStats {
  static constexpr int kRows = 64;

  float shifts[kRows];  ///< log2 P = (score - max) · unit_log2 + shift
  float deltas[kRows];  ///< dO · O - dLSE
  /// 0 if the maxima of its slot are all 0, as they are unless an LSE is so large that rounding it
  /// would show. Otherwise one more than the record's number.
  u32 with_maxima;
  u32 tickets;  ///< how many work tiles of a listed kernel have taken their turn at its dQ
  u32 filler[2];
};

/// What few calls need of the same queries. It is never copied to shared memory.
struct RareRowStats {
  float maxima[RowStats::kRows];
  float d_sinks[RowStats::kRows];   ///< each row's term
  float d_s_sums[RowStats::kRows];  ///< over all keys, or NaN if only the keys can tell
};

/// The RowStats of all heads. Each sequence has whole slots, as a grid of tiles of kSlotRows has.
struct StatsTable {
  static constexpr int kSlotRows = 128;
  static constexpr int kSlotRecords = kSlotRows / RowStats::kRows;

  /// The record with which the slots begin that a tile's sequence has in one head.
  template <class Tile>
  [[nodiscard]] constexpr u32 first_record(const Tile& tile, int head) const {
    const u32 slot = Tile::kPacked
                         ? head * slots + tile.first_query_row() / kSlotRows + tile.batch + 1
                         : (tile.batch * heads + head) * slots;
    return slot * kSlotRecords;
  }

  /// How many rows of that record lie before the sequence.
  [[nodiscard]] constexpr int spare_rows(int queries) const {
    return ends_with_sequence ? -queries & (kSlotRows - 1) : 0;
  }

  [[nodiscard]] constexpr char* at(u32 record) const { return data + record * sizeof(RowStats); }

  [[nodiscard]] constexpr char* maximum(u32 record, u32 row) const {
    return rare + record * sizeof(RareRowStats) + row * sizeof(float);
  }
  [[nodiscard]] constexpr char* d_sink(u32 record, u32 row) const {
    return maximum(record, row) + sizeof(RareRowStats::maxima);
  }
  [[nodiscard]] constexpr char* d_s_sum(u32 record, u32 row) const {
    return d_sink(record, row) + sizeof(RareRowStats::d_sinks);
  }

  char* data;
  char* rare;
  int heads;
  int slots;  ///< of a head of a sequence, or of a head of a packed batch
  bool ends_with_sequence;
};

/// The dK/dV splits of a KV head: its work is divided by query heads, and then by queries.
struct DkvSplits {
  /// Those of `blocks` that belong to a split. They have kRows queries, and count from the first of
  /// the sequence's slots.
  template <int kRows>
  [[nodiscard]] constexpr Range blocks_of(int split, Range blocks) const {
    const int part = query_parts.divide(split).remainder;
    const int span = part_rows / kRows;
    const int begin = max_of(blocks.begin, part * span);
    const int end =
        part + 1 == query_parts.value() ? blocks.end : min_of(blocks.end, (part + 1) * span);
    return {begin, max_of(begin, end)};
  }

  int count = 1;
  int query_heads = 1;  ///< of each split
  Divisor query_parts{1};
  int part_rows = 0;      ///< whole slots; the last part has all that remain
  bool are_fp32 = false;  ///< or else like q
};

/// What every backward kernel needs to know.
struct BackwardProblem {
  ForwardProblem forward;  ///< its out, lse and saved are only read
  Tensor<const char> q, k, v, d_out;
  Tensor<char> d_q;
  Tensor<char> d_k, d_v;  ///< with a head for each split
  DkvSplits splits;
  StatsTable stats;
  float scale;
};

struct PrepareBackwardArguments {
  static constexpr int kSlotWarps = 4;
  static constexpr int kWarpsPerSm = 24;

  BackwardProblem problem;
  Tensor<const char> d_lse;  ///< data is null when there is none
  TileOrder order;
  Range slots;  ///< in that order
  int blocks;
  u32* counters;  ///< set to 0: one for each record, and one before them
};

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

/// The gradient of a bias or of the sinks, or its partial sums, along the axes of the scores.
struct BroadcastGradient {
  [[nodiscard]] constexpr char* at(int batch, int head, int query, int key) const {
    return rows.at(batch, head, query) + key * key_stride;
  }

  Tensor<char> rows;
  i64 key_stride;
  bool is_fp32;  ///< or else like q
};

struct SumPartialsArguments {
  static constexpr int kThreads = 1024;
  static constexpr int kSharedBytes = kThreads * sizeof(float);

  const char* partials = nullptr;  ///< a dense fp32 matrix of terms by entries
  BroadcastGradient gradient = {};
  i64 terms;
  int entries;
  Divisor block_entries;         ///< a power of 2
  Divisor heads, queries, keys;  ///< the gradient's extents
};

/// An axis of the scores, in sequences, heads or tiles.
struct BiasAxis {
  [[nodiscard]] constexpr Range split(int index) const {
    const int shortest = size / splits;
    const int longer = size % splits;
    const int begin = index * shortest + min_of(index, longer);
    return {begin, begin + shortest + (index < longer ? 1 : 0)};
  }

  int size;
  int splits;  ///< how many thread blocks it is divided among: `size`, unless it is summed
  bool is_summed;
};

struct BiasGradientArguments {
  static constexpr int kThreads = 128;
  static constexpr int kMostCtasPerSm = 3;
  static constexpr int kTile = 64;  ///< queries, keys, and columns of a head at a time
  static constexpr int shared_bytes(Element element) {
    return 4 * bytes_of(element, kTile * kTile);
  }

  BackwardProblem problem;
  BiasAxis batch, heads, queries, keys;
  BroadcastGradient sums;  ///< along a summed axis it has an entry for each split
};

}  // namespace tileattn::device
