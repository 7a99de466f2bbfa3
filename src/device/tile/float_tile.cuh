#pragma once

#include "device/ptx/memory.cuh"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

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

}  // namespace tileattn::device
