// GQA folding and split-KV in the Hopper forward, for calls whose plain tiles would be half empty,
// too few for the GPU, or too unequal.
#pragma once

#include "device/shared/types.hpp"

namespace tileattn::device {

/// A row of a KV split's result: the values in fp32, and a sector for their SoftmaxState.
constexpr int split_row_bytes(int dim_v) { return (dim_v + 8) * kFloatBytes; }

struct Splitting {
  int blocks;   ///< of each KV split but a tile's last
  float slots;  ///< at most
  float time;
};

/// What the tiles of a call add up to, in blocks of keys. The GPU chooses the number of KV splits
/// by this from the lengths, and the host chooses the tiles by it from the shape.
///
/// The unit of time is one SM's for one block. The constants were fitted on an H100.
struct TileWork {
  static constexpr int kFewestSplitBlocks = 2;
  static constexpr int kCandidates = 32;

  /// The numbers of splits that are tried: each up to 16, and then in steps that grow.
  static constexpr int candidate(int index) {
    return index < 16 ? index + 1 : (index % 4 + 5) << (index / 4 - 2);
  }

  /// With so many equal splits of the longest tile, or with a short one more if `most_slots` allow.
  /// Shorter tiles have fewer. `split_size` weighs the moving of a split's result against a block.
  /// It is 1 for a full tile of 128 columns.
  [[nodiscard]] constexpr Splitting with(int splits, float sms, float split_size,
                                         float most_slots) const {
    const int length = max_of(static_cast<int>(ceil_div<u32>(longest, splits)), kFewestSplitBlocks);
    const Splitting equal{length, slots(splits, length), time(length, sms, split_size)};
    const float idle = sms - tiles * static_cast<float>(splits);
    if (!is_one_sequence || !is_even() || idle < 1) return equal;
    const Splitting shorter = with_remainders(static_cast<float>(splits), idle, split_size);
    const bool gains = shorter.blocks < length && shorter.time + kWorthRemainders < equal.time;
    return gains && shorter.slots <= most_slots ? shorter : equal;
  }

  /// The only two ways for batch-invariant tiles: whole, or split into all their segments.
  [[nodiscard]] constexpr Splitting with_segments(bool splits, int segment, float sms,
                                                  float split_size) const {
    const int length = splits ? segment : round_up(longest, segment);
    return {length, slots(ceil_div(longest, length), length), time(length, sms, split_size)};
  }

  [[nodiscard]] constexpr bool is_even() const {
    return blocks > kEven * tiles * static_cast<float>(longest);
  }
  [[nodiscard]] constexpr float total_time() const { return blocks + kStart * tiles; }

  float tiles;
  float blocks;
  float padded_blocks;  ///< if each tile had as many as its sequence's longest
  int longest;
  float memory;  ///< the time to read all keys and values once
  bool is_one_sequence;

 private:
  /// A sequence has a slot for each split of each tile, unless no tile of it is split.
  [[nodiscard]] constexpr float slots(int splits, int split_blocks) const {
    if (split_blocks >= longest) return 0;
    const float whole = 1.001F * padded_blocks / static_cast<float>(split_blocks);
    return min_of(tiles * static_cast<float>(splits), whole + min_of(whole, tiles));
  }

  [[nodiscard]] constexpr float time(int split_blocks, float sms, float split_size) const {
    const auto length = static_cast<float>(min_of(split_blocks, longest));
    const bool is_split = split_blocks < longest;
    const float written = is_split ? split_size : 0;
    if (is_even()) {  // whole rounds, each bound by arithmetic or by memory
      const float parts = tiles * up(static_cast<float>(longest) / length);
      const float rounds = up(parts / sms);
      const float part_memory = memory / parts;
      const auto round = [&](float busy) {
        return kStart + kWritingSplit * written + overlapped(length, part_memory * busy);
      };
      return (rounds - 1) * round(sms) + round(parts - (rounds - 1) * sms) +
             (is_split ? combining(parts, split_size) : 0);
    }
    // Here some slots stay empty, and the combine kernel must look at those too.
    const float parts = blocks / length;
    const float writing = kWritingBesideLoads * written;
    const float starts = max_of(tiles, parts + tiles / 2) * kStart + parts * writing;
    const float last = is_split ? length : blocks / tiles;
    const float busy = max_of(blocks / sms, memory) + starts / sms + kTail * last;
    return max_of(busy, kStart + writing + length) +
           (is_split ? kCombining + kReadingSplit * parts : 0);
  }

  /// Each tile leaves a remainder, and the SMs that would be idle take those in turn. That works
  /// only in one sequence, whose last splits are scheduled last.
  [[nodiscard]] constexpr Splitting with_remainders(float splits, float idle,
                                                    float split_size) const {
    const float each = up(tiles / idle);
    const float overhead = kStart + kWritingBesideLoads * split_size;
    const float length =
        up((each * static_cast<float>(longest) + (each - 1) * overhead) / (each * splits + 1));
    const float parts = tiles * (splits + 1);
    return {max_of(static_cast<int>(length), kFewestSplitBlocks), parts,
            overhead + overlapped(length, memory) + combining(parts, split_size)};
  }

  /// A ring of a few stages hides the shorter of the two only if it is much the shorter.
  static constexpr float overlapped(float arithmetic, float loads) {
    const float longer = max_of(arithmetic, loads);
    const float ratio = min_of(arithmetic, loads) / longer;
    return longer * (1 + kUnhidden * ratio * ratio * ratio);
  }

  static constexpr float combining(float parts, float split_size) {
    return kCombining + kReadingSplit * max_of(parts / 2, parts - kSplitsInL2) * split_size;
  }

  static constexpr float kWorthRemainders = 1;
  static constexpr float kStart = 0.7F;
  static constexpr float kWritingSplit = 1.2F;
  static constexpr float kWritingBesideLoads = 2.0F;  // of the SMs that are in mid-tile
  static constexpr float kUnhidden = 0.25F;
  static constexpr float kReadingSplit = 0.04F;
  static constexpr float kSplitsInL2 = 150;
  static constexpr float kCombining = 2.2F;
  static constexpr float kEven = 0.85F;
  static constexpr float kTail = 0.22F;  // of the last tile, for which its SM works alone

  static constexpr float up(float x) {
    return x < 1e6F ? static_cast<float>(static_cast<int>(x + 0.999F)) : x;
  }
};

/// Whose result a slot holds.
struct SplitRecord {
  int batch;
  int head;       ///< the tile's first
  int heads;      ///< that exist
  int first_row;  ///< of the tile in q
  Range queries;  ///< that exist, counted from there
  int split;
  int splits;  ///< of the tile, whose slots are adjacent; 0 if the slot stays empty
};

/// The workspace: how many slots the call uses, a record for each, and their rows.
struct SplitSlots {
  [[nodiscard]] constexpr i64 slot_bytes(int dim_v) const {
    return i64{rows.value()} * split_row_bytes(dim_v);
  }
  [[nodiscard]] constexpr i64 bytes(int dim_v) const {
    return record_at(capacity) + capacity * slot_bytes(dim_v);
  }

  [[nodiscard]] constexpr char* used() const { return data; }
  [[nodiscard]] constexpr char* record(int slot) const { return data + record_at(slot); }
  [[nodiscard]] constexpr char* row(int slot, int row, int dim_v) const {
    return record(capacity) + i64{slot * rows.value() + row} * split_row_bytes(dim_v);
  }

  char* data;
  int capacity;  ///< 0 if the call does not split
  Divisor rows;  ///< of a slot: a multiple of 16

 private:
  static constexpr i64 record_at(int slot) { return (1 + slot) * i64{sizeof(SplitRecord)}; }
};

/// A tile has the same queries of several heads of a GQA group, head after head. The rows after
/// those hold zeros. A group's last tile may reach into the next group, whose rows it does not
/// write.
struct Folding {
  struct Place {
    int head;
    int query;
  };

  [[nodiscard]] constexpr int rows() const { return heads * queries.value(); }
  [[nodiscard]] constexpr Place place_of(int row) const {
    const auto [head, query] = queries.divide(row);
    return {head, query};
  }

  int heads;
  Divisor queries;      ///< a multiple of 16, if the variant's scores differ by head
  Divisor group_tiles;  ///< how many tiles cover a group's heads
  Divisor head_tiles;   ///< and all heads
  float key_memory;     ///< TileWork::memory of one key in all KV heads
  float split_size;     ///< as in TileWork::time()
  int split_blocks;     ///< of a KV split, if the host knows the lengths; otherwise 0
  SplitSlots slots;
};

}  // namespace tileattn::device
