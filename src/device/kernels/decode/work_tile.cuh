// How a warp of the decode kernel finds its partition's work tiles, from nothing but the lengths.
#pragma once

#include "device/attention/request.cuh"
#include "device/shared/decode_arguments.hpp"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
struct DecodeWorkTile {
  using Head = Request<kConfig.element, kVariant>;

  /// Whether the warps of a block divide the keys of one tile.
  static __forceinline__ bool divides_keys(const DecodeArguments& arguments) {
    return kConfig.can_divide_keys() && arguments.schedule != DecodeSchedule::by_warp;
  }
  static __forceinline__ bool is_unsplit(const DecodeArguments& arguments) {
    return kConfig.can_divide_keys() && arguments.schedule == DecodeSchedule::unsplit;
  }

  /// Calls f(work) for each tile of the partition, until that returns false.
  template <class F>
  static __forceinline__ void for_each(const DecodeArguments& arguments, int partition_index, F f) {
    const ForwardProblem& problem = arguments.problem;
    const int used = used_sequences<kVariant>(problem);
    float prefill_rows = 0;  // that a forward kernel takes through a step
    const int batch_size = problem.ragged.batch_size;
    Sequence own_sequence{};
    int longest = 0;  // of the lane's requests, in steps
    const ItemRuns requests(batch_size, [&](int index) -> int {
      if (index >= batch_size) return 0;
      const Head request(problem, index, used);
      own_sequence = request.own_sequence;
      const Range blocks = request.template blocks<kConfig.keys()>();
      const int steps = blocks.end - blocks.begin;
      if (Head::kPacked && request.tokens(problem) == 0) {
        prefill_rows += static_cast<float>(request.own_sequence.queries) * kConfig.heads * steps;
      }
      const int units = ceil_div<u32>(request.tokens(problem), kTokens);
      longest = max_of(longest, units > 1 ? StreamKPartition::kMostSteps : units * steps);
      return units * (kStartingSteps + steps);
    });
    const bool makes_room =
        Head::kPacked && ptx::any_lane(prefill_rows > kRowsWorthRoom * requests.total());
    const bool has_few_steps =
        requests.total() < DecodeArguments::kAmpleSteps * arguments.partitions;
    const int partitions = has_few_steps ? arguments.partitions_of_few_steps
                           : makes_room  ? arguments.partitions_beside_prefill
                                         : arguments.partitions;
    // With more steps, a warp's restarts matter less than the partitions that would stay idle.
    const bool may_align =
        !kConfig.has_fixed_splits && 1 < batch_size && batch_size <= partitions &&
        (divides_keys(arguments) || requests.total() <= kMostAlignedSteps * partitions);
    AlignedSplits aligned{};
    if (is_unsplit(arguments)) {
      aligned = {1, max_of(ptx::max_of_lanes(longest), kFewestSteps)};
    } else if (may_align) {
      aligned =
          AlignedSplits::of(requests.total(), partitions, batch_size, ptx::max_of_lanes(longest));
    }
    const StreamKPartition partition =
        aligned.parts > 0 ? StreamKPartition(aligned.start_of(batch_size),
                                             batch_size * aligned.parts, partition_index)
                          : StreamKPartition(requests.total(), partitions, partition_index);
    const Range own = partition.steps();
    if (own.begin >= own.end) return;

    const int only = aligned.parts > 0 ? static_cast<u32>(partition_index) / aligned.parts : 0;
    const int end = aligned.parts > 0 ? only + 1 : batch_size;
    for (auto [index, start] = aligned.parts > 0
                                   ? Item{only, aligned.start_of(only) - kStartingSteps}
                                   : requests.near(own.begin);
         start < own.end && index < end; ++index) {
      // A peek is never cached. But it serves only a batch in which each lane has one request.
      const Head request =
          kVariant.peeks ? Head(index, broadcast(own_sequence, index)) : Head(problem, index, used);
      const Range blocks = request.template blocks<kConfig.keys()>();
      const int steps = blocks.end - blocks.begin;
      const int tokens = request.tokens(problem);
      for (int tile = 0; tile * kTokens < tokens; ++tile) {
        start += kStartingSteps + steps;
        const Range unit{start - steps, start};
        if (!unit.meets(own)) continue;
        const int ordinal = arguments.first_unit(index, request.first_query_row()) + tile;
        const Segment segment =
            kConfig.has_fixed_splits
                ? partition.fixed_segment(ordinal, unit, min_of(tokens, kTokens))
                : partition.balanced_segment(ordinal, unit);
        if (segment.steps.begin >= segment.steps.end) continue;
        if (!f(DecodeWorkTile{request, tile * kTokens, blocks, ordinal, segment,
                              own_part(arguments, segment.steps)}))
          return;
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
  Range steps;  ///< the warp's part of the segment, which may be empty

 private:
  /// The first warp's is never empty.
  static __forceinline__ Range own_part(const DecodeArguments& arguments, Range steps) {
    if (!divides_keys(arguments)) return steps;
    const auto edge = [&](u32 n) {
      return steps.begin +
             static_cast<int>(ceil_div<u32>(n * (steps.end - steps.begin), kConfig.warps()));
    };
    const u32 own = ptx::thread_index_afresh() / 32;
    return {edge(own), edge(own + 1)};
  }

  static __forceinline__ Sequence broadcast(Sequence own, int from_lane) {
    const auto take = [&](auto&... fields) {
      ((fields = static_cast<int>(ptx::broadcast(fields, from_lane))), ...);
    };
    take(own.first_query_row, own.first_key_row, own.queries, own.keys, own.offset,
         own.seen_by_first.begin, own.seen_by_first.end);
    return own;
  }

  static constexpr int kTokens = kConfig.tokens();
  static constexpr int kMostAlignedSteps = 20;
  /// A step of decoding takes as long as about 250 rows of prefill. A tenth of that is worth SMs.
  static constexpr float kRowsWorthRoom = 25;
};

}  // namespace tileattn::device
