// The walk of a tile of queries over the blocks of keys, which producer and consumers share.
//
// It goes backwards, so the blocks that need a mask come first: the last one, which may reach past
// the keys, and those on the causal diagonal.
#pragma once

#include "device/shared/sequence.hpp"

namespace tileattn::device {

/// With kStartsAtDiagonal it starts there, and comes round to the later blocks at the end.
template <Variant kVariant, int kKeys, bool kStartsAtDiagonal = false>
struct KeyWalk {
  /// Visits the keys that any of the `cluster_queries` sees. Block 0 begins at `first_key`.
  static __forceinline__ KeyWalk over(const Sequence& sequence, Range queries,
                                      Range cluster_queries, int first_key) {
    Range blocks =
        blocks_meeting<kKeys>(sequence.seen_by_any<kVariant>(cluster_queries).from(first_key));
    // A tile that sees no key still visits one block, all masked, which keeps the pipeline in step.
    if (blocks.begin >= blocks.end) blocks = {0, 1};
    int first_block = blocks.end - 1;
    if constexpr (kStartsAtDiagonal) {
      const i64 position = i64{cluster_queries.end - 1} + sequence.offset - first_key;
      first_block = static_cast<int>(clamp<i64>(position / kKeys, blocks.begin, first_block));
    }
    return {first_block, blocks,
            blocks_within<kKeys>(sequence.seen_by_all<kVariant>(queries).from(first_key))};
  }

  /// One of `count` KV splits, of which none is empty. Each but the last has `length` blocks, and
  /// the first has the last keys.
  [[nodiscard]] __forceinline__ KeyWalk split(int index, int count, int length) const {
    static_assert(kVariant.windowed, "a split need not begin with block 0");
    const int end = blocks.end - index * length;
    const Range part{index == count - 1 ? blocks.begin : end - length, end};
    return {clamp(first_block, part.begin, part.end - 1), part, unmasked};
  }

  [[nodiscard]] __forceinline__ int lowest_block() const {
    return kVariant.windowed ? blocks.begin : 0;
  }
  [[nodiscard]] __forceinline__ int last_block() const {
    return kStartsAtDiagonal && first_block + 1 < blocks.end ? first_block + 1 : lowest_block();
  }

  [[nodiscard]] __forceinline__ int block_at(int step) const {
    const int block = first_block - step;
    return kStartsAtDiagonal && block < blocks.begin ? block + blocks.end - blocks.begin : block;
  }

  /// Producer: calls f(block) for each block in turn.
  template <class F>
  __forceinline__ void for_each_block(F f) const {
#pragma unroll 1
    for (int step = 0; step < blocks.end - blocks.begin; ++step) f(block_at(step));
  }

  /// Consumer: the same after the first block. Unmasked blocks have a loop of their own.
  template <class Masked, class Unmasked>
  __forceinline__ void for_each_later_block(Masked masked_step, Unmasked unmasked_step) const {
    Range lap{lowest_block(), first_block};
#pragma unroll 1
    for (int laps = 0; laps < (kStartsAtDiagonal ? 2 : 1); ++laps) {
      for (int block = lap.end; block > lap.begin;) {
        if constexpr (kVariant.causal || kVariant.windowed || kStartsAtDiagonal) {
          if (!unmasked.holds(block - 1)) {
            masked_step(--block);
            continue;
          }
        }
        const int last = kVariant.windowed ? max_of(lap.begin, unmasked.begin) : lap.begin;
#pragma unroll 1
        do {
          unmasked_step(--block);
        } while (block > last);
      }
      lap = {first_block + 1, blocks.end};
    }
  }

  /// The same with a loop for each edge, and so two copies of the masked step.
  template <class Masked, class Unmasked>
  __forceinline__ void for_each_later_block_by_phase(Masked masked_step,
                                                     Unmasked unmasked_step) const {
    static_assert(!kStartsAtDiagonal);
    int block = first_block;
    if constexpr (kVariant.causal) {
#pragma unroll 1
      while (block > max_of(unmasked.end, blocks.begin)) masked_step(--block);
    }
#pragma unroll 1
    while (block > unmasked.begin) unmasked_step(--block);
    if constexpr (kVariant.windowed) {
#pragma unroll 1
      while (block > blocks.begin) masked_step(--block);
    }
  }

  int first_block;
  Range blocks;
  Range unmasked;  ///< those of them in which every query sees every key
};

}  // namespace tileattn::device
