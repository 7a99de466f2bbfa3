// How a warp of the decode kernel finds its partition's work tiles, from nothing but the lengths.
#pragma once

#include "device/attention/mixed_load.cuh"
#include "device/kernels/decode/requests.cuh"

namespace tileattn::device {

template <DecodeConfig kConfig, Variant kVariant>
struct DecodeWorkTile {
  using Head = Request<kConfig.element, kVariant>;

  /// Whether the warps of a block divide the keys of one tile.
  static __forceinline__ bool divides_keys(const DecodeArguments& arguments) {
    return kConfig.can_divide_keys() && arguments.schedule.divides_keys;
  }

  /// A batch-invariant tile walks backwards, as the tiled kernels do.
  [[nodiscard]] __forceinline__ int first_key(int step) const {
    return (kConfig.is_invariant() ? blocks.end - 1 - step : blocks.begin + step) * kConfig.keys();
  }

  Head request;
  int first_token;
  Range blocks;  ///< of keys: the whole unit's steps
  int ordinal;   ///< of the unit
  UnitPart part;
  Range steps;  ///< the warp's own among those of the part, which may be empty
};

/// A partition, and the requests that it may meet. For a whole warp.
template <DecodeConfig kConfig, Variant kVariant>
struct DecodeScheduler {
  using WorkTile = DecodeWorkTile<kConfig, kVariant>;
  using Requests = DecodeRequests<kConfig.element, kVariant>;
  using Head = typename WorkTile::Head;

  static __forceinline__ DecodeScheduler of(const DecodeArguments& arguments,
                                            const Requests& requests, int partition_index) {
    const ForwardProblem& problem = arguments.problem;
    const int count = requests.size();
    MixedLoad<kVariant> load;
    int longest = 0;  // of the lane's requests, in steps
    const ItemRuns runs(count, [&](int index) -> int {
      if (index >= count) return 0;
      const Head request = requests.of_lane(index);
      const Range blocks = request.template blocks<kConfig.keys()>();
      const int steps = blocks.end - blocks.begin;
      if constexpr (Head::kPacked) load.add(problem, request.own_sequence);
      const int units = ceil_div<u32>(request.tokens(problem), kTokens);
      longest = max_of(longest, units > 1 ? StreamKPartition::kMostSteps
                                          : units * (missing_steps(blocks) + steps));
      return units * (kStartingSteps + steps);
    });
    const int total = runs.total();
    if (arguments.schedule.is_unsplit) return {{total, 1, 0}, {0, 0}, 1};

    const bool has_few_steps = total < DecodeArguments::kAmpleSteps * arguments.partitions;
    int partitions = has_few_steps ? arguments.partitions_of_few_steps : arguments.partitions;
    if (Head::kPacked && arguments.shares_gpu) {
      const float own = load.fractions().decode * static_cast<float>(arguments.partitions);
      partitions = clamp(static_cast<int>(own), 1, partitions);
    }
    // With more steps, a warp's restarts matter less than the partitions that would stay idle.
    const bool gains_by_aligning =
        kConfig.is_invariant() || (count > 1 && (WorkTile::divides_keys(arguments) ||
                                                 total <= kMostAlignedSteps * partitions));
    if (gains_by_aligning && count <= partitions) {
      longest = ptx::max_of_lanes(longest);
      const auto aligned =
          kConfig.is_invariant()
              ? AlignedSplits::in_segments(total, partitions, count, longest, kSegment)
              : AlignedSplits::of(total, partitions, count, longest);
      if (aligned.parts > 0) {
        const int only = static_cast<u32>(partition_index) / aligned.parts;
        int start = aligned.start_of(only) - kStartingSteps;
        if (kConfig.is_invariant() && only < count)
          start += missing_steps(requests.of_warp(only).template blocks<kConfig.keys()>());
        return {{aligned, partition_index}, {only, start}, min_of(only + 1, count)};
      }
    }
    const StreamKPartition partition(total, partitions, partition_index);
    const Range own = partition.steps();
    return {partition, count > 1 ? runs.near(own.begin) : Item{0, 0},
            own.begin < own.end ? count : 0};
  }

  /// Calls f(work) for each work tile. If that returns false, so does this, at once.
  template <class F>
  __forceinline__ bool for_each(const DecodeArguments& arguments, const Requests& requests,
                                F f) const {
    const Range own = partition.steps();
    for (auto [index, start] = first; start < own.end && index < end; ++index) {
      const Head request = requests.of_warp(index);
      const Range blocks = request.template blocks<kConfig.keys()>();
      const int steps = blocks.end - blocks.begin;
      const int tokens = request.tokens(arguments.problem);
      for (int tile = 0; tile * kTokens < tokens; ++tile) {
        start += kStartingSteps + steps;
        const Range unit{start - steps, start};
        if (!unit.meets(own)) continue;
        const int ordinal = arguments.first_unit(request.batch, request.first_query_row()) + tile;
        const UnitPart part =
            kConfig.is_invariant()
                ? partition.whole_segments(ordinal, unit, kSegment, missing_steps(blocks),
                                           arguments.unit_slots)
                : partition.balanced_part(ordinal, unit);
        if (part.steps.begin >= part.steps.end) continue;
        if (!f(WorkTile{request, tile * kTokens, blocks, ordinal, part,
                        own_steps(arguments, part.steps)}))
          return false;
      }
    }
    return true;
  }

  StreamKPartition partition;
  Item first;  ///< a request that begins no later than the partition
  int end;     ///< of the requests

 private:
  /// From the first segment of a batch-invariant unit, which has its last keys.
  static __forceinline__ int missing_steps(Range blocks) {
    return kConfig.is_invariant() ? -blocks.end & (kSegment - 1) : 0;
  }

  /// The first warp's is never empty.
  static __forceinline__ Range own_steps(const DecodeArguments& arguments, Range steps) {
    if (!WorkTile::divides_keys(arguments)) return steps;
    const auto edge = [&](u32 n) {
      const u32 scaled = n * (steps.end - steps.begin);
      return steps.begin + static_cast<int>(arguments.schedule.is_thin
                                                ? ceil_div<u32>(scaled, kConfig.warps() - 1)
                                                : ceil_div<u32>(scaled, kConfig.warps()));
    };
    const u32 own = static_cast<u32>(ptx::thread_index_afresh()) / 32;
    return {edge(own), edge(own + 1)};
  }

  static constexpr int kTokens = kConfig.tokens();
  static constexpr int kSegment = segment_blocks(kConfig.keys());
  static constexpr int kMostAlignedSteps = 20;
};

}  // namespace tileattn::device
