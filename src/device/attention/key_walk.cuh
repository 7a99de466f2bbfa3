// The walk of a tile of queries over the blocks of keys, which producer and consumers share.
//
// It goes backwards, so the blocks that need a mask come first: the last one, which may reach past
// the keys, and those on the causal diagonal.
#pragma once

#include "device/attention/kept_scores.cuh"
#include "device/shared/invariance.hpp"
#include "device/shared/sequence.hpp"

namespace tileattn::device {

template <Variant kVariant, int kKeys>
struct KeyWalk {
  /// Visits the keys that any of the `cluster_queries` sees. Block 0 begins at `first_key`.
  static __forceinline__ KeyWalk over(const Sequence& sequence, Range queries,
                                      Range cluster_queries, int first_key) {
    Range blocks =
        blocks_meeting<kKeys>(sequence.seen_by_any<kVariant>(cluster_queries).from(first_key));
    // A tile that sees no key still visits one block, all masked, which keeps the pipeline in step.
    if (blocks.begin >= blocks.end) blocks = {0, 1};
    return {blocks, blocks_within<kKeys>(sequence.seen_by_all<kVariant>(queries).from(first_key))};
  }

  /// With key_indices, the blocks are of their entries.
  static __forceinline__ KeyWalk over_entries(int count) {
    return {blocks_meeting<kKeys>({0, max_of(count, 1)}), {}};
  }

  /// The block from which its KV splits count back. Those of an invariant walk are its segments.
  [[nodiscard]] __forceinline__ int end_of_splits() const {
    return kVariant.invariant ? round_up(blocks.end, segment_blocks(kKeys)) : blocks.end;
  }

  /// One of `count` KV splits, of which none is empty. The first has the last keys.
  [[nodiscard]] __forceinline__ KeyWalk split(int index, int count, int length) const {
    static_assert(kVariant.windowed, "a split need not begin with block 0");
    const int end = end_of_splits() - index * length;
    return {{index == count - 1 ? blocks.begin : end - length, min_of(end, blocks.end)}, unmasked};
  }

  [[nodiscard]] __forceinline__ int first_block() const { return blocks.end - 1; }
  [[nodiscard]] __forceinline__ int last_block() const {
    return kVariant.windowed ? blocks.begin : 0;
  }
  /// Its number among the blocks of the sequence.
  [[nodiscard]] __forceinline__ int number_of(int block) const { return block; }
  [[nodiscard]] __forceinline__ int block_at(int step) const { return first_block() - step; }
  [[nodiscard]] __forceinline__ bool is_unmasked(int block) const { return unmasked.holds(block); }
  /// If the sequence's blocks form runs of that `length`: whether the one before lay in another.
  static __forceinline__ bool enters_run(int block, u32 length) {
    return static_cast<u32>(block + 1) % length == 0;
  }

  /// Producer: calls f(block) for each block in turn.
  template <class F>
  __forceinline__ void for_each_block(F f) const {
#pragma unroll 1
    for (int step = 0; step < blocks.end - blocks.begin; ++step) f(block_at(step));
  }

  /// Consumer: the same after the first block, with all unmasked blocks as one Range.
  template <class Masked, class Unmasked>
  __forceinline__ void for_each_later_run(Masked masked_step, Unmasked unmasked_run) const {
    for (int block = first_block(); block > last_block();) {
      if constexpr (kVariant.causal || kVariant.windowed) {
        if (!unmasked.holds(block - 1)) {
          masked_step(--block);
          continue;
        }
      }
      const int last = kVariant.windowed ? max_of(last_block(), unmasked.begin) : 0;
      unmasked_run(Range{last, block});
      block = last;
    }
  }

  /// The same block by block, with a loop for each edge and so two copies of the masked step.
  template <class Masked, class Unmasked>
  __forceinline__ void for_each_later_block_by_phase(Masked masked_step,
                                                     Unmasked unmasked_step) const {
    int block = first_block();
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

  Range blocks;
  Range unmasked;  ///< those of them in which every query sees every key
};

/// The same over the blocks of a list, which has at least one. A `block` is a place in the list.
struct ListedWalk {
  ListedWalk() = default;
  explicit __forceinline__ ListedWalk(BlockList list) : blocks{0, list.size()}, list(list) {}

  [[nodiscard]] __forceinline__ int first_block() const { return blocks.end - 1; }
  [[nodiscard]] __forceinline__ int last_block() const { return 0; }
  [[nodiscard]] __forceinline__ int number_of(int block) const { return list[block].block; }
  [[nodiscard]] __forceinline__ int block_at(int step) const { return first_block() - step; }
  [[nodiscard]] __forceinline__ bool is_unmasked(int block) const { return list[block].is_full(); }
  [[nodiscard]] __forceinline__ bool enters_run(int block, u32 length) const {
    return static_cast<u32>(number_of(block)) / length !=
           static_cast<u32>(number_of(block + 1)) / length;
  }

  template <class F>
  __forceinline__ void for_each_block(F f) const {
#pragma unroll 1
    for (int block = first_block(); block >= 0; --block) f(block);
  }

  template <class Masked, class Unmasked>
  __forceinline__ void for_each_later_run(Masked masked_step, Unmasked unmasked_run) const {
    for (int block = first_block(); block > 0;) {
      if (const ListEntry next = list[block - 1]; next.is_full()) {
        unmasked_run(Range{next.first_of_run(), block});
        block = next.first_of_run();
      } else {
        masked_step(--block);
      }
    }
  }

  Range blocks;
  BlockList list;
};

}  // namespace tileattn::device
