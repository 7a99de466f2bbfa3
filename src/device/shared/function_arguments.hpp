// What the kernels of a call with a mask or a score function are told, beyond their own arguments.
#pragma once

#include "device/shared/alignment.hpp"

namespace tileattn::device {

/// How a mask meets a block. From 0 on, it is the slot of the block's bitmap.
struct BlockCode {
  static constexpr int kPatterns = 64;  ///< the first slots, whose bitmaps many blocks share
  static constexpr int kEvaluate = -1;  ///< it is partial, but the bitmaps were used up
  static constexpr int kFull = -2;      ///< in a list, less the place at which its run begins
  static constexpr int kHidden = 1 << 31;
};

/// A block that a tile visits.
struct ListEntry {
  [[nodiscard]] constexpr bool is_full() const { return code <= BlockCode::kFull; }
  /// The place in the list from which all entries up to this full one are full.
  [[nodiscard]] constexpr int first_of_run() const { return BlockCode::kFull - code; }

  int block;
  int code;
};

/// For each tile of queries the blocks of keys that it visits, in their order, or the other way
/// round. Heads that the mask does not tell apart share one grid of lists, and so do the sequences
/// of a dense batch. A packed batch has one grid, whose tiles are its slots.
struct BlockLists {
  [[nodiscard]] constexpr int grid_of(int batch, int head) const {
    return batch * batch_step + head * head_step;
  }

  /// The count stands before the first entry.
  [[nodiscard]] constexpr char* list(int grid, int tile) const {
    return entries + ((grid * tiles + tile) * (blocks + i64{1}) + 1) * sizeof(ListEntry);
  }

  /// How many of the grid's tiles before this one visit their block of that number. `tile` may be
  /// one past the last.
  [[nodiscard]] constexpr char* earlier_visits(int grid, int tile, int block) const {
    return visits + ((grid * (tiles + i64{1}) + tile) * blocks + block) * sizeof(int);
  }

  char* entries;
  char* bitmaps;
  char* visits;  ///< only for a kernel that adds to its blocks
  int batch_step;
  int head_step;
  int tiles;
  int blocks;
};

/// It follows a kernel's own arguments, of which other calls would otherwise have more to copy.
struct FunctionArguments {
  static constexpr int kMostWords = 512;

  BlockLists of_queries;  ///< of tiles of queries
  BlockLists of_keys;
  u32 words[kMostWords];  ///< the mask's arrays and numbers, and then the score function's
};

/// A BlockCode for each block of each tile of each grid.
struct BlockCodes {
  [[nodiscard]] constexpr i64 index(int row, int block) const { return i64{row} * blocks + block; }

  char* data;
  int rows;  ///< the tiles of all grids
  int blocks;
};

struct ClassifyArguments {
  static constexpr int kWarpsPerSm = 24;

  ForwardProblem problem;
  BlockCodes codes;
  Divisor tiles;       ///< of a grid
  Divisor heads;       ///< that have a grid
  Divisor parts;       ///< the warps that divide a tile's blocks
  Divisor rows_apart;  ///< from one warp of a thread block to the next
  int stagger;         ///< likewise, in blocks
  int thread_blocks;
  Alignment alignment;
  char* bitmaps;
  int slots;  ///< after those of the patterns
  u32* slots_taken;

  // In place of the codes, the booleans of a BlockMask.
  char* keep;
  char* full;
};

struct ListArguments {
  static constexpr int kThreads = 128;

  BlockCodes codes;
  BlockLists lists;
  int columns;  ///< the blocks of all grids, if their visits are counted
  u32* slots_taken;
  bool needs_an_entry;  ///< an empty list gets one whose scores are all masked
};

}  // namespace tileattn::device
