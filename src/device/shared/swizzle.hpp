// The layout of tiles in shared memory.
#pragma once

#include "device/shared/element.hpp"

namespace tileattn::device {

constexpr int panel_columns(Element element, int columns) {
  const int bytes = bytes_of(element, columns);
  return min_of(bytes & -bytes, 128) / bytes_of(element);
}

/// Where each 16-byte chunk of a tile lies in shared memory.
///
/// The tile is cut into panels 128 bytes wide (64 or 32 if 128 does not divide it), stored one
/// after another. With the swizzle, a chunk's place within its row is XORed with the number of its
/// 128-byte line, so that the same chunk of 8 neighbouring rows covers all 32 banks. That is
/// also how TMA writes a tile and how wgmma reads one.
template <Element kType, int kRowCount, int kColumnCount, bool kSwizzled = true>
struct TileLayout {
  static constexpr Element kElement = kType;
  static constexpr int kElementBytes = bytes_of(kElement);
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kBytes = kRows * kColumns * kElementBytes;

  static constexpr int kPanelColumns = panel_columns(kElement, kColumns);
  static constexpr int kRowBytes = kPanelColumns * kElementBytes;
  static constexpr u32 kChunkBits = kRowBytes - kChunkBytes;

  static constexpr u32 offset(u32 row, u32 column) {
    const u32 in_panel = row * kRowBytes + column % kPanelColumns * kElementBytes;
    const u32 twist = kSwizzled ? (in_panel / 128 * kChunkBytes) & kChunkBits : 0;
    return column / kPanelColumns * (kRows * kRowBytes) + (in_panel ^ twist);
  }

  /// offset(row + rows, column + columns), given offset(row, column), where neither sum carries
  /// within a group of 8 rows or within a panel. For constant steps the XOR has a handful of
  /// results, which stay in registers, and the rest becomes an instruction's immediate offset.
  static constexpr u32 advance(u32 start, u32 rows, u32 columns) {
    const u32 step = offset(rows, columns);
    return kSwizzled ? (start ^ (step & kChunkBits)) + (step & ~kChunkBits) : start + step;
  }
};

/// One panel for a warp, through which it writes an accumulator of kColumns.
template <Element kElement, int kColumns, int kRows = 16>
using StagingLayout = TileLayout<kElement, kRows, panel_columns(kElement, kColumns)>;

/// How wgmma finds an operand in shared memory, which lies there in swizzled panels whose rows have
/// `row_bytes`: 32, 64 or 128.
constexpr u64 matrix_descriptor(u32 address, u32 row_bytes, u32 panel_bytes) {
  const u64 swizzle_mode = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
  const u64 eight_rows = 8 * row_bytes;
  return (address & 0x3ffff) >> 4 | u64{panel_bytes} >> 4 << 16 | eight_rows >> 4 << 32 |
         swizzle_mode << 62;
}

/// The same operand from `bytes` further on. Only the low word changes, which saves a carry.
constexpr u64 advance_descriptor(u64 descriptor, u32 bytes) {
  return (descriptor & 0xffffffff00000000) | (static_cast<u32>(descriptor) + (bytes >> 4));
}

}  // namespace tileattn::device
