// The gradient of the bias: dS, made anew and summed over the axes along which it is broadcast.
//
// Roles     A block has a tile of the gradient, and visits the tiles of scores that add to it, or a
//           split of them. The rest is as in score_gradients.cuh.
// Shared    At the end it holds the sums.
#pragma once

#include "device/kernels/common/score_gradients.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class BiasGradient : ScoreGradients<kConfig.element, kVariant> {
  using Base = ScoreGradients<kConfig.element, kVariant>;
  using Base::kTile, Base::problem_, Base::warp_row_;
  using Tile = typename Base::Tile;
  using Scores = typename Base::Scores;

 public:
  using Arguments = BiasGradientArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr bool kHasFewOperands =
      kVariant.bias == Bias::like_q && kVariant.mask == Mask::none && !kVariant.softcap &&
      !kVariant.dropout && !kVariant.alibi && !kVariant.score_mod && !kVariant.mask_mod;
  static constexpr int kCtasPerSm = Arguments::kMostCtasPerSm - (kHasFewOperands ? 0 : 1);

  static __forceinline__ void run(const Arguments& arguments) {
    int index = ptx::block_index();
    const auto split_of = [&](const BiasAxis& axis) {
      const int split = index % axis.splits;
      index /= axis.splits;
      return split;
    };
    const int key_split = split_of(arguments.keys);
    const int query_split = split_of(arguments.queries);
    const int head_split = split_of(arguments.heads);
    const int batch_split = index;
    const Range keys = arguments.keys.split(key_split);
    const Range queries = arguments.queries.split(query_split);
    const Range heads = arguments.heads.split(head_split);
    const Range sequences = arguments.batch.split(batch_split);

    BiasGradient kernel(arguments);
    for (int batch = sequences.begin; batch < sequences.end; ++batch) {
      for (int head = heads.begin; head < heads.end; ++head) {
        for (int block = queries.begin; block < queries.end; ++block) {
          const Tile tile(arguments.problem.forward, {batch, head, block}, kTile);
          if (!has_function_slope<kVariant>() && arguments.keys.is_summed &&
              kernel.add_known_sums(tile, key_split == 0))
            continue;
          for (int key_block = keys.begin; key_block < keys.end; ++key_block) {
            kernel.add(tile, key_block * kTile - tile.first_key_row());
          }
        }
      }
    }
    kernel.write(batch_split, head_split, query_split, key_split);
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kSumsPerRow = kTile + 8;  // which spreads a warp's stores over the banks

  /// The entries that the tile's rows or columns become: one for each that exists, or one for all.
  struct Side {
    __forceinline__ Side(const BiasAxis& axis, int split, int length)
        : first(axis.is_summed ? split : split * kTile),
          entries(axis.is_summed ? 1 : min_of(length - first, kTile)),
          terms(axis.is_summed ? min_of(length, kTile) : 1) {}

    [[nodiscard]] __forceinline__ Range terms_of(int entry) const { return {entry, entry + terms}; }

    int first;
    int entries;
    int terms;
  };

  explicit __forceinline__ BiasGradient(const Arguments& arguments)
      : Base(arguments.problem), arguments_(arguments) {
    sums_.clear();
  }

  /// In place of add() for all keys, unless a row's sum is not known. One split `counts` them.
  __forceinline__ bool add_known_sums(const Tile& tile, bool counts) {
    static_assert(kTile == RowStats::kRows);
    const u32 record = problem_.stats.first_record(tile, tile.head) + tile.first_query / kTile;
    float known[Scores::kLaneRows];
    bool is_unknown = false;
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const int row = warp_row_ + Scores::row(i, lane_afresh());
      known[i] = as_float(ptx::load_bits<4>(problem_.stats.d_s_sum(record, row)));
      is_unknown |= known[i] != known[i];
    }
    if (ptx::any_thread(is_unknown)) return false;
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      if (counts && Scores::column(0) == 0) sums_(i, 0) += known[i];
    }
    return true;
  }

  __forceinline__ void add(const Tile& tile, int first_key) {
    this->template recompute<Wrt::bias>(tile, first_key, [&](const Scores&, const Scores& d_s) {
      for_each_entry<Scores>([&](int i, int j) { sums_(i, j) += d_s(i, j); });
    });
  }

  /// Folds the tile's rows or columns, if those axes are summed too.
  __forceinline__ void write(int batch_split, int head_split, int query_split,
                             int key_split) const {
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; j += 2) {
        ptx::store_shared(sum_at(warp_row_ + Scores::row(i), Scores::column(j)), sums_(i, j),
                          sums_(i, j + 1));
      }
    }
    ptx::sync_block();

    const Sequence& whole = problem_.forward.whole;
    const Side rows(arguments_.queries, query_split, whole.queries);
    const Side columns(arguments_.keys, key_split, whole.keys);
    const BroadcastGradient& to = arguments_.sums;
    const int column = ptx::thread_index() % kTile;
    if (column >= columns.entries) return;
    for (int row = ptx::thread_index() / kTile; row < rows.entries; row += kThreads / kTile) {
      store_number<kElement>(
          to.at(batch_split, head_split, rows.first + row, columns.first + column),
          sum_of(rows.terms_of(row), columns.terms_of(column)), to.is_fp32);
    }
  }

  static __forceinline__ float sum_of(Range rows, Range columns) {
    float sum = 0;
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
      for (int column = columns.begin; column < columns.end; ++column) {
        sum += load_shared_number(sum_at(row, column));
      }
    }
    return sum;
  }

  static __forceinline__ u32 sum_at(u32 row, u32 column) {
    return ptx::shared_memory() + (row * kSumsPerRow + column) * sizeof(float);
  }

  const Arguments& arguments_;
  Scores sums_;
};

}  // namespace tileattn::device
