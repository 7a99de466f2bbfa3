// The tile schedulers: which thread block or warp computes which work tile, and in what order.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// One block of query rows of one head of one sequence.
struct TileIndex {
  int batch;
  int head;
  int block;
};

/// The order in which query tiles start. The heads of all sequences are cut into sections whose K
/// and V fit the L2 together. Within a section the last query blocks go first: under a causal mask
/// they are the longest, and the short ones then fill the gaps at the end.
class TileOrder {
 public:
  TileOrder() = default;

  /// batch_size * heads * blocks is below 2^31, and section_heads is at most batch_size * heads.
  /// The last section takes the heads that are left over, and at least `last_heads` if it can.
  constexpr TileOrder(int batch_size, int heads, int blocks, int section_heads, int last_heads = 1)
      : heads_(heads),
        section_tiles_(section_heads * blocks),
        section_heads_(section_heads),
        full_sections_(max_of(batch_size * heads - last_heads, 0) / section_heads),
        last_section_heads_(batch_size * heads - full_sections_ * section_heads),
        blocks_(blocks) {}

  [[nodiscard]] constexpr TileIndex operator[](int index) const {
    return in_section(section_tiles_.divide(index).quotient, blocks_, index);
  }

  /// The same if only the first `blocks` of each head are counted.
  [[nodiscard]] constexpr TileIndex among_first(int blocks, int index) const {
    return in_section(static_cast<int>(static_cast<u32>(index) / (section_heads_.value() * blocks)),
                      blocks, index);
  }

  [[nodiscard]] constexpr int heads() const { return heads_.value(); }
  [[nodiscard]] constexpr int blocks() const { return blocks_; }

  /// For tiles of keys, of which a causal mask makes the first the longest.
  [[nodiscard]] constexpr TileIndex first_blocks_first(int index) const {
    const auto [batch, head, block] = (*this)[index];
    return {batch, head, blocks_ - 1 - block};
  }

  /// The same, but no head's first block waits for its section. Sparse masks often let all queries
  /// see the first keys, whose tile would then end long after the others.
  [[nodiscard]] constexpr TileIndex first_of_all_heads_first(int index) const {
    const int all_heads = full_sections_ * section_heads_.value() + last_section_heads_.value();
    if (index < all_heads)
      return {heads_.divide(index).quotient, heads_.divide(index).remainder, 0};
    const auto [batch, head, block] = among_first(blocks_ - 1, index - all_heads);
    return {batch, head, blocks_ - 1 - block};
  }

 private:
  [[nodiscard]] constexpr TileIndex in_section(int section, int blocks, int index) const {
    const int first_head = min_of(section, full_sections_) * section_heads_.value();
    const Divisor width = section < full_sections_ ? section_heads_ : last_section_heads_;
    const auto [rank, head_in_section] = width.divide(index - first_head * blocks);
    const auto [batch, head] = heads_.divide(first_head + head_in_section);
    return {batch, head, blocks - 1 - rank};
  }

  Divisor heads_;
  Divisor section_tiles_;
  Divisor section_heads_;
  int full_sections_;
  Divisor last_section_heads_;
  int blocks_;
};

/// A worker's item in a round. Going back and forth evens out items that get shorter.
constexpr u32 item_in_round(u32 round, u32 worker, u32 workers) {
  return round * workers + (round % 2 == 0 ? worker : workers - 1 - worker);
}

enum class Pairing { singly, pairs, pairs_then_ramp };

/// Assigns the query tiles to persistent workers statically, so it needs no counter.
///
/// The items go in the order of the heads, so that the workers share K and V in the L2. For that to
/// be fair the items must be equally long. Where tiles grow with their block, an item is therefore
/// a pair of a late tile and an early one; of an odd number, the last tile is an item alone. The
/// last heads' tiles go singly, longest first. A ramp is two rounds' worth of those: assigned back
/// and forth, it ends all workers together wherever in a round it begins.
class PersistentScheduler {
 public:
  PersistentScheduler() = default;

  /// batch_size * heads * blocks is below 2^31.
  constexpr PersistentScheduler(int batch_size, int heads, int blocks, Pairing pairing, int sms)
      : heads_(heads),
        items_per_head_(pairing == Pairing::singly ? blocks : ceil_div(blocks, 2)),
        last_heads_(clamp(pairing == Pairing::pairs_then_ramp ? (2 * sms + blocks / 2) / blocks : 1,
                          1, batch_size * heads)),
        first_heads_(batch_size * heads - last_heads_.value()),
        singles_per_head_(pairing == Pairing::singly ? blocks : blocks % 2),
        blocks_(blocks),
        first_items_(first_heads_ * items_per_head_.value()),
        items_(first_items_ + last_heads_.value() * blocks),
        workers_(min_of<u32>(items_, sms)) {}

  /// Gives each item a worker of its own, which leaves the scheduling to the GPU.
  constexpr void launch_a_block_for_each_work_tile() { workers_ = items_; }

  [[nodiscard]] constexpr u32 workers() const { return workers_; }

  /// Calls f(TileIndex) for each of the worker's tiles.
  template <class F>
  constexpr void for_each_tile(u32 worker, F f) const {
    bool is_second = false;
    for (u32 round = 0, item = worker; item < items_;
         item = item_in_round(round, worker, workers_)) {
      const bool is_late = item >= first_items_;
      const auto [major, minor] = is_late
                                      ? last_heads_.divide(static_cast<int>(item - first_items_))
                                      : items_per_head_.divide(static_cast<int>(item));
      const int rank = is_late ? major : minor;
      const auto [batch, head] = heads_.divide(is_late ? first_heads_ + minor : major);
      const int block = is_second ? rank - singles_per_head_ : blocks_ - 1 - rank;
      is_second = !is_second && !is_late && rank >= singles_per_head_;
      if (!is_second) ++round;
      f(TileIndex{batch, head, block});
    }
  }

 private:
  Divisor heads_;
  Divisor items_per_head_;
  Divisor last_heads_;
  int first_heads_;
  int singles_per_head_;
  int blocks_;
  u32 first_items_;
  u32 items_;
  u32 workers_;
};

// Decoding is scheduled by stream-K. A unit is some tokens of a request, whose keys are walked in
// steps. The steps of all units lie end to end, and are cut into equal partitions. A unit that
// spans several partitions is computed in KV splits, whose results go to slots in the workspace.

/// Where a unit's splits lie, if it has more than one.
struct KvSplits {
  int first_slot;
  int count;
};

/// The part of a unit that one partition computes.
struct UnitPart {
  /// For the first part of a unit of `unit_steps`.
  [[nodiscard]] constexpr KvSplits splits(int unit_steps) const {
    return {slot, 1 + ceil_div(unit_steps - steps.end, split_steps)};
  }

  Range steps;
  int split_steps;
  int slot;       ///< of its first result; any others follow
  bool is_whole;  ///< the unit has no other part
};

/// Fewer are not worth a result of their own.
inline constexpr int kFewestSteps = 2;
/// What starting a unit costs, in steps. So many lie idle before each.
inline constexpr int kStartingSteps = 2;

/// A few units of about one length each get the same number of whole partitions. None then starts a
/// second unit, and there are fewer splits.
struct AlignedSplits {
  /// Without parts if stream-K partitions would be much shorter. No unit has more than `longest`.
  static constexpr AlignedSplits of(int all_steps, u32 partitions, u32 units, u32 longest) {
    const u32 parts = partitions / units;
    const u32 length = max_of(ceil_div(longest, parts), u32{kFewestSteps});
    const bool is_as_short = i64{length - 1} * partitions <= all_steps + all_steps / 16;
    return {is_as_short ? static_cast<int>(parts) : 0, static_cast<int>(length)};
  }

  /// The same in whole segments. A stream-K partition may have a `segment` more than its share.
  static constexpr AlignedSplits in_segments(int all_steps, u32 partitions, u32 units, u32 longest,
                                             u32 segment) {
    const u32 parts = partitions / units;
    const u32 length = max_of(round_up(ceil_div(longest, parts), segment), segment);
    const bool is_as_short = i64{length - segment} * partitions <= all_steps;
    return {is_as_short ? static_cast<int>(parts) : 0, static_cast<int>(length)};
  }

  [[nodiscard]] constexpr int start_of(int unit) const { return unit * parts * length; }

  int parts;
  int length;
};

/// One of the equal parts of all units' steps.
class StreamKPartition {
 public:
  static constexpr int kMostSteps = 1 << 30;

  constexpr StreamKPartition(int all_steps, int partitions, int partition)
      : length_(max_of(ceil_div<u32>(all_steps, partitions), u32{kFewestSteps})),
        index_(partition),
        own_{partition * length_, min_of((partition + 1) * length_, all_steps)} {}

  constexpr StreamKPartition(AlignedSplits aligned, int partition)
      : length_(aligned.length),
        index_(partition),
        own_{partition * length_, (partition + 1) * length_} {}

  [[nodiscard]] constexpr Range steps() const { return own_; }

  /// The unit is split where partitions end. `unit` is its place among all steps.
  [[nodiscard]] constexpr UnitPart balanced_part(int ordinal, Range unit) const {
    return {part_of(unit), length_, split_units_before(ordinal, unit) + index_, own_.covers(unit)};
  }

  /// The unit is split only between its segments, of `length` steps each. The first lacks `missing`
  /// of those. A segment belongs to the partition in which it begins. The first partition merges
  /// its segments itself, into the slot of the last, so only a unit in which a partition ends needs
  /// slots.
  [[nodiscard]] constexpr UnitPart whole_segments(int ordinal, Range unit, int length, int missing,
                                                  int unit_slots) const {
    const int steps = unit.end - unit.begin;
    const Range part = part_of(unit);
    const Range segments{part.begin == 0 ? 0 : ceil_div(part.begin + missing, length),
                         ceil_div(part.end + missing, length)};
    const Range own{max_of(segments.begin * length - missing, 0),
                    min_of(segments.end * length - missing, steps)};
    const int first_slot = split_units_before(ordinal, unit) * unit_slots;
    return {own, length, first_slot + (part.begin == 0 ? segments.end - 1 : segments.begin),
            own.covers({0, steps})};
  }

 private:
  /// At most. Each has the end of a partition within it.
  [[nodiscard]] constexpr int split_units_before(int ordinal, Range unit) const {
    return min_of(ordinal, static_cast<int>(static_cast<u32>(unit.begin) / length_));
  }

  [[nodiscard]] constexpr Range part_of(Range unit) const {
    return Range{max_of(unit.begin, own_.begin), min_of(unit.end, own_.end)}.from(unit.begin);
  }

  int length_;
  int index_;
  Range own_;
};

}  // namespace tileattn::device
