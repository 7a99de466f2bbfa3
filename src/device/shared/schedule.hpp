#pragma once

#include "device/shared/divisor.hpp"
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

  /// sequences * heads * blocks is below 2^31, and section_heads is at most sequences * heads.
  constexpr TileOrder(int batch_size, int heads, int blocks, int section_heads)
      : heads_(heads),
        section_tiles_(section_heads * blocks),
        section_heads_(section_heads),
        last_section_heads_(max_of(batch_size * heads % section_heads, 1)),
        full_sections_(batch_size * heads / section_heads),
        blocks_(blocks) {}

  [[nodiscard]] constexpr TileIndex operator[](int index) const {
    const auto [section, in_section] = section_tiles_.divide(index);
    const Divisor width = section < full_sections_ ? section_heads_ : last_section_heads_;
    const auto [rank, head_in_section] = width.divide(in_section);
    const auto [batch, head] = heads_.divide(section * section_heads_.value() + head_in_section);
    return {batch, head, blocks_ - 1 - rank};
  }

  /// The same if only the first `blocks` of each head are counted.
  [[nodiscard]] constexpr TileIndex among_first(int blocks, int index) const {
    const int tiles = section_heads_.value() * blocks;
    const auto section = static_cast<int>(static_cast<u32>(index) / tiles);
    const auto [batch, head, block] = (*this)[index + section * (section_tiles_.value() - tiles)];
    return {batch, head, block - (blocks_ - blocks)};
  }

  [[nodiscard]] constexpr int heads() const { return heads_.value(); }
  [[nodiscard]] constexpr int blocks() const { return blocks_; }

  /// For tiles of keys, of which a causal mask makes the first the longest.
  [[nodiscard]] constexpr TileIndex first_blocks_first(int index) const {
    const auto [batch, head, block] = (*this)[index];
    return {batch, head, blocks_ - 1 - block};
  }

 private:
  Divisor heads_;
  Divisor section_tiles_;
  Divisor section_heads_;
  Divisor last_section_heads_;
  int full_sections_;
  int blocks_;
};

}  // namespace tileattn::device
