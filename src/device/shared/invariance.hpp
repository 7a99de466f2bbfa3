// Batch invariance: the arithmetic that gives a row the same bits in every forward kernel.
//
// 1. A score is one chain of products over ascending groups of 16 dims. mma.sync and wgmma agree.
// 2. Keys form blocks, counted from the sequence's first key, which are walked backwards. Each
//    raises the running max exactly, and adds to the output in ascending groups of 16 keys. A
//    hidden key adds an exact zero.
// 3. Blocks form segments, counted likewise. Each has a softmax of its own, and they are merged one
//    by one, from the last to the first. KV splits fall only between segments.
// 4. RowResult ends the row.
#pragma once

namespace tileattn::device {

/// The keys of a block.
constexpr int invariant_block_keys(int d_head) { return d_head <= 128 ? 128 : 64; }

/// Longer segments would cost the forward fewer merges, and leave a decode fewer thread blocks.
inline constexpr int kSegmentKeys = 2048;

constexpr int segment_blocks(int block_keys) { return kSegmentKeys / block_keys; }

}  // namespace tileattn::device
