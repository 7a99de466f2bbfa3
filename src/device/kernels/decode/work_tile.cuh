// How a warp of the decode kernel finds its partition's work tiles, from nothing but the lengths.
#pragma once

#include "device/attention/request.cuh"
#include "device/shared/decode_arguments.hpp"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
struct DecodeWorkTile {
  using Head = Request<kConfig.element, kVariant>;

  /// Calls f(work) for each tile of the partition, until that returns false.
  template <class F>
  static __forceinline__ void for_each(const DecodeArguments& arguments, int partition_index, F f) {
    const ForwardProblem& problem = arguments.problem;
    const int used = used_sequences<kVariant>(problem);
    float prefill_rows = 0;  // that a forward kernel takes through a step
    const ItemRuns requests(problem.ragged.batch_size, [&](int index) -> int {
      if (index >= problem.ragged.batch_size) return 0;
      const Head request(problem, index, used);
      const Range blocks = request.template blocks<kConfig.keys()>();
      const int steps = blocks.end - blocks.begin;
      if (Head::kPacked && request.tokens(problem) == 0) {
        prefill_rows += static_cast<float>(request.own_sequence.queries) * kConfig.heads * steps;
      }
      return ceil_div<u32>(request.tokens(problem), kTokens) * (kStartingSteps + steps);
    });
    const bool makes_room =
        Head::kPacked && ptx::any_lane(prefill_rows > kRowsWorthRoom * requests.total());
    const StreamKPartition partition(
        requests.total(), makes_room ? arguments.partitions_beside_prefill : arguments.partitions,
        partition_index);
    const Range own = partition.steps();
    if (own.begin >= own.end) return;

    // The lengths may have changed since they were added up, if they are only peeked at.
    for (auto [index, start] = requests.near(own.begin);
         start < own.end && index < problem.ragged.batch_size; ++index) {
      const Head request(problem, index, used);
      const Range blocks = request.template blocks<kConfig.keys()>();
      const int steps = blocks.end - blocks.begin;
      const int tokens = request.tokens(problem);
      for (int tile = 0; tile * kTokens < tokens; ++tile) {
        start += kStartingSteps + steps;
        const Range unit{start - steps, start};
        if (!unit.meets(own)) continue;
        const int ordinal = index * arguments.units_per_request + tile;
        const Segment segment =
            kConfig.has_fixed_splits
                ? partition.fixed_segment(ordinal, unit, min_of(tokens, kTokens))
                : partition.balanced_segment(ordinal, unit);
        if (segment.steps.begin >= segment.steps.end) continue;
        if (!f(DecodeWorkTile{request, tile * kTokens, blocks, ordinal, segment})) return;
      }
    }
  }

  [[nodiscard]] __forceinline__ int first_key(int step) const {
    return (blocks.begin + step) * kConfig.keys();
  }

  Head request;
  int first_token;
  Range blocks;  ///< of keys: the whole unit's steps
  int ordinal;   ///< of the unit
  Segment segment;

 private:
  static constexpr int kTokens = kConfig.tokens();
  /// A step of decoding takes as long as about 250 rows of prefill. A tenth of that is worth SMs.
  static constexpr float kRowsWorthRoom = 25;
};

}  // namespace tileattn::device
