// The work tiles of the Hopper backward kernels that keep queries, and their producer.
#pragma once

#include "device/attention/kept_scores.cuh"
#include "device/attention/query_tile.cuh"
#include "device/kernels/sm90/retry.cuh"
#include "device/kernels/sm90/tile_scheduler.cuh"

namespace tileattn::device::hopper {

template <BackwardConfig kConfig, Variant kVariant>
struct QueryTiles {
  static constexpr int kQueries = kConfig.B_r;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr bool kRetries = kVariant.hides_keys();
  using Tile = QueryTile<kConfig.element, kVariant>;

  struct Visit {
    int first_key;
    int code;
  };

  struct WorkTile {
    [[nodiscard]] __forceinline__ bool exists() const { return keys.begin < keys.end; }
    [[nodiscard]] __forceinline__ Corner corner() const {
      return {0, tile.first_query, tile.first_query_row(), tile.head, tile.batch_entry()};
    }

    /// A listed kernel walks its list as if that were all the keys. This gives the true ones, and
    /// their BlockCode.
    [[nodiscard]] __forceinline__ Visit resolve(int first_key,
                                                const ForwardProblem& problem) const {
      if constexpr (kVariant.listed) {
        const auto [block, code] =
            BlockList::of_queries<kQueries>(problem, tile)[static_cast<u32>(first_key) / kKeys];
        return {block * kKeys - spare_keys(tile.sequence(problem)), code};
      }
      return {first_key, BlockCode::kFull};
    }

    Tile tile;
    Range keys;  ///< whole blocks of them
    u32 record;
    int is_retry = 0;
  };
  using Retries = RetryLog<WorkTile, 8>;

  /// All that the producer warp does. It takes tiles from a counter, longest first.
  template <class Shared, class Load>
  static __forceinline__ void produce(const HopperBackwardArguments& arguments, Shared& shared,
                                      Load load) {
    const auto launch = [&](const WorkTile& work) {
      shared.mailbox.send(work);
      load(work);
    };
    schedule_backward<kVariant>(arguments, [&](int index, int used) {
      const Tile tile(arguments.problem.forward, arguments.order[index], kQueries, used);
      if (tile.is_empty()) return;
      const WorkTile work = work_for(tile, arguments.problem);
      if (!work.exists()) return;  // its dQ is already 0
      if constexpr (kRetries) shared.retries.add(work);
      launch(work);
      if constexpr (kRetries) shared.retries.settle(launch);
    });
    if (lane() != 0) return;
    if constexpr (kRetries) shared.retries.settle_all(launch);
    shared.mailbox.send(WorkTile{});
  }

 private:
  static __forceinline__ int spare_keys(const Sequence& sequence) {
    return Alignment::of_hopper_backward(kVariant, false).spare_keys<kKeys, kVariant>(sequence);
  }

  static __forceinline__ WorkTile work_for(Tile tile, const BackwardProblem& problem) {
    const Sequence& sequence = tile.sequence(problem.forward);
    const u32 spare_rows = Tile::kPacked ? problem.stats.spare_rows(sequence.queries) : 0;
    const u32 record = problem.stats.first_record(tile, tile.head) +
                       (tile.first_query + spare_rows / kQueries * kQueries) / RowStats::kRows;
    tile.first_query -= static_cast<int>(spare_rows % kQueries);
    if constexpr (kVariant.listed)
      return {
          tile, {0, BlockList::of_queries<kQueries>(problem.forward, tile).size() * kKeys}, record};
    const int spare = spare_keys(sequence);
    // Rows past the last query must not draw in keys past the visible ones.
    const Range seen = sequence.seen_by_any<kVariant>(
        {tile.first_query, min_of(tile.first_query + kQueries, sequence.queries)});
    const Range blocks = blocks_meeting<kKeys>(seen.from(-spare));
    return {tile, Range{blocks.begin * kKeys, blocks.end * kKeys}.from(spare), record};
  }
};

}  // namespace tileattn::device::hopper
