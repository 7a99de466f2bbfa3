// Tiles in shared memory, and their way to and from a warp's registers.
#pragma once

#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/shared/swizzle.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

template <class Layout>
struct SharedTile {
  u32 address;

  /// A thread's place in the tile, from which it reaches others by constant steps.
  struct Cursor {
    u32 tile;
    u32 offset;

    [[nodiscard]] __forceinline__ u32 at(int rows, int columns) const {
      return tile + Layout::advance(offset, rows, columns);
    }
  };

  [[nodiscard]] __forceinline__ Cursor cursor(u32 row, u32 column) const {
    return {address, Layout::offset(row, column)};
  }

  /// The same tile without its first rows; `row` is a multiple of 8.
  [[nodiscard]] __forceinline__ SharedTile from_row(u32 row) const {
    return {address + row * Layout::kRowBytes};
  }

  [[nodiscard]] __forceinline__ u32 end() const { return address + Layout::kBytes; }
};

enum class Role {
  left,              ///< the tile is A
  left_transposed,   ///< the tile is Aᵀ
  right,             ///< the tile is B
  right_transposed,  ///< the tile is Bᵀ
};

/// A GEMM operand that stays in shared memory and is loaded a slice of the inner axis at a time.
/// B may be only every kSpacing-th group of 16 columns, from `first_column` on.
template <Role kRole, int kOuter, class Layout, int kSpacing = 1>
struct SharedOperand {
  SharedTile<Layout> tile;
  u32 first_column = 0;

  template <int kWidth>
  [[nodiscard]] __forceinline__ Operand<kOuter, kWidth> slice(int start) const {
    // Lanes 0-7 address a block's first 8x8 matrix, lanes 8-15 its second, and so on.
    const u32 second = lane() / 8 % 2 * 8;
    const u32 third = lane() / 16 * 8;
    constexpr bool kIsTransposed =
        kRole == Role::left_transposed || kRole == Role::right_transposed;
    const auto cursor = kIsTransposed ? tile.cursor(lane() % 8 + third, second)
                                      : tile.cursor(lane() % 8 + second, first_column + third);
    Operand<kOuter, kWidth> part;
    part.fill([&](u32(&block)[4], int outer, int inner) {
      if constexpr (kRole == Role::right || kRole == Role::left_transposed) {
        ptx::load_matrices_transposed(block, cursor.at(start + inner, kSpacing * outer));
      } else {
        ptx::load_matrices(block, cursor.at(outer, start + inner));
      }
    });
    return part;
  }
};

/// The first kRows rows of the tile as A.
template <int kRows, class Layout>
__forceinline__ auto as_left(SharedTile<Layout> tile) {
  return SharedOperand<Role::left, kRows, Layout>{tile};
}

template <class Layout>
__forceinline__ auto as_left_transposed(SharedTile<Layout> tile) {
  return SharedOperand<Role::left_transposed, Layout::kColumns, Layout>{tile};
}

template <class Layout>
__forceinline__ auto as_right(SharedTile<Layout> tile) {
  return SharedOperand<Role::right, Layout::kColumns, Layout>{tile};
}

template <class Layout>
__forceinline__ auto as_right_transposed(SharedTile<Layout> tile) {
  return SharedOperand<Role::right_transposed, Layout::kRows, Layout>{tile};
}

/// Calls f(address) for each chunk of a row. A rolled loop takes few registers from the caller.
template <class Layout, class F>
__forceinline__ void for_each_chunk(SharedTile<Layout> tile, u32 row, F f) {
#pragma unroll 1
  for (u32 column = 0; column < Layout::kPanelColumns; column += chunk_elements(Layout::kElement)) {
    const u32 address = tile.cursor(row, 0).at(0, column);
#pragma unroll
    for (int panel = 0; panel < Layout::kColumns; panel += Layout::kPanelColumns) {
      f(address + Layout::offset(0, panel));
    }
  }
}

/// For one thread.
template <class Layout>
__forceinline__ void clear_row(SharedTile<Layout> tile, u32 row) {
  for_each_chunk(tile, row, [](u32 address) { ptx::store_shared(address, Chunk{}); });
}

/// Fills the first rows of the tile.
template <class Layout, int kRows>
__forceinline__ void store(SharedTile<Layout> to, Operand<kRows, Layout::kColumns> from) {
  using Tile = Accumulator<kRows, Layout::kColumns>;
  const u32 own = lane_afresh();
  from.fill([&](u32(&block)[4], int row, int column) {
    if constexpr (ptx::kHasStoreMatrices) {
      ptx::store_matrices(to.cursor(own % 16, own / 16 * 8).at(row, column), block);
    } else {
      const auto cursor = to.cursor(Tile::row(0, own), Tile::column(0, own));
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        ptx::store_shared(cursor.at(row + r % 2 * 8, column + r / 2 * 8), block[r]);
      }
    }
  });
}

/// The same with a warp's accumulator from `first_column` on, rounded.
template <class Layout, class Tile>
__forceinline__ void store_rounded(SharedTile<Layout> to, const Tile& from, int first_column) {
  store(to, to_operand<Layout::kElement>(from).template slice<Layout::kColumns>(first_column));
}

/// A warp's accumulator of 16 rows in shared memory, row after row. Each run of 32 bytes changes
/// places within its line by the row's number, which keeps four rows in different banks.
template <class Tile>
struct FloatTile {
  static constexpr int kRowBytes = Tile::kColumns * sizeof(float);
  static constexpr int kBytes = Tile::kRows * kRowBytes;
  static_assert(kRowBytes % 128 == 0);

  u32 address;

  __forceinline__ void store(const Tile& tile) const {
    for_each_pair(
        [&](u32 pair, int i, int j) { ptx::store_shared(pair, tile(i, j), tile(i, j + 1)); });
  }

  __forceinline__ void load(Tile& tile) const {
    for_each_pair(
        [&](u32 pair, int i, int j) { ptx::load_shared(pair, tile(i, j), tile(i, j + 1)); });
  }

  __forceinline__ void add_to(Tile& tile) const {
    for_each_pair([&](u32 pair, int i, int j) {
      float first, second;
      ptx::load_shared(pair, first, second);
      tile(i, j) += first;
      tile(i, j + 1) += second;
    });
  }

 private:
  template <class F>
  __forceinline__ void for_each_pair(F f) const {
    const u32 own = lane_afresh();
    const u32 first = address + own / 4 * kRowBytes + own / 4 % 4 * 32 + own % 4 * 8;
#pragma unroll
    for (int j = 0; j < Tile::kLaneColumns; j += 2) {
#pragma unroll
      for (int i = 0; i < Tile::kLaneRows; ++i) {
        f((first ^ j / 2 % 4 * 32) + j / 8 * 128 + 8 * i * kRowBytes, i, j);
      }
    }
  }
};

/// An Operand on its way from one warp to another. It lies in shared memory as it does in the
/// registers, so that each lane reads what the lane of the same number wrote.
template <Element kElement, int kOuter>
struct ParkedOperand {
  u32 address;

  /// The same from a later point of the inner axis on.
  [[nodiscard]] __forceinline__ ParkedOperand from(int inner) const {
    return {address + inner * bytes_of(kElement, kOuter)};
  }

  template <int kInner>
  __forceinline__ void store(Operand<kOuter, kInner> operand) const {
    operand.fill([&](u32(&block)[4], int outer, int inner) {
      ptx::store_shared(own_chunk(outer, inner), Chunk{block[0], block[1], block[2], block[3]});
    });
  }

  template <int kWidth>
  [[nodiscard]] __forceinline__ Operand<kOuter, kWidth> slice(int start) const {
    Operand<kOuter, kWidth> part;
    part.fill([&](u32(&block)[4], int outer, int inner) {
      const Chunk chunk = ptx::load_shared(own_chunk(outer, start + inner));
#pragma unroll
      for (int r = 0; r < 4; ++r) block[r] = chunk.pairs[r];
    });
    return part;
  }

 private:
  [[nodiscard]] __forceinline__ u32 own_chunk(int outer, int inner) const {
    return from(inner).address + (bytes_of(kElement, outer) + lane()) * kChunkBytes;
  }
};

/// The same for an Accumulator, cut to the upper 24 bits of each number. A fragment takes three
/// words, whose low bytes hold its fourth number.
template <class Tile>
struct ParkedAccumulator {
  static constexpr int kFragments = Tile::kLaneRows * Tile::kLaneColumns / 4;
  static constexpr int kChunks = ceil_div(3 * kFragments, 4);
  static constexpr int kBytes = 32 * kChunks * kChunkBytes;

  u32 address;

  __forceinline__ void store(const Tile& tile) const {
    Chunk chunks[kChunks]{};
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      const auto& own = tile.fragments[n / kAcross][n % kAcross];
#pragma unroll
      for (int r = 0; r < 3; ++r)
        word(chunks, n, r) = ptx::select_bytes(own[r], own[3], 0x3215 + r);
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) ptx::store_shared(own_chunk(c), chunks[c]);
  }

  [[nodiscard]] __forceinline__ Tile load() const {
    Chunk chunks[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) chunks[c] = ptx::load_shared(own_chunk(c));
    Tile tile;
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      auto& own = tile.fragments[n / kAcross][n % kAcross];
#pragma unroll
      for (int r = 0; r < 3; ++r) own[r] = as_float(word(chunks, n, r) & ~0xFFU);
      const u32 lower = ptx::select_bytes(word(chunks, n, 0), word(chunks, n, 1), 0x0400);
      own[3] = as_float(ptx::select_bytes(lower, word(chunks, n, 2), 0x4210));
    }
    return tile;
  }

 private:
  static constexpr int kAcross = Tile::kColumns / 8;

  static __forceinline__ u32& word(Chunk (&chunks)[kChunks], int fragment, int r) {
    return chunks[(3 * fragment + r) / 4].pairs[(3 * fragment + r) % 4];
  }

  [[nodiscard]] __forceinline__ u32 own_chunk(int index) const {
    return address + (32 * index + lane()) * kChunkBytes;
  }
};

}  // namespace tileattn::device
