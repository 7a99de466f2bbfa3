// The tile registers and their instructions in software, after Intel's Software Developer's Manual.

#include "amx_model.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>

namespace tileattn::cpu::test {
namespace {

constexpr int kTiles = 8;
constexpr int kMaxRows = 16;
constexpr int kMaxColumns = 16;  // of four bytes

struct Tile {
  int rows = 0;  ///< 0 until it is configured
  int row_bytes = 0;
  std::array<std::array<std::uint32_t, kMaxColumns>, kMaxRows> data{};
};

thread_local std::array<Tile, kTiles> tiles;

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "AMX would fault: %s\n", fault);
  std::abort();
}

Tile& configured(int tile) {
  require(tile >= 0 && tile < kTiles && tiles[tile].rows > 0, "the tile is not configured");
  require(tiles[tile].row_bytes % 4 == 0, "the tile's rows are not whole words");
  return tiles[tile];
}

float flushed(float x) {
  return std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

/// The bf16 number in the low or the high half.
float number(std::uint32_t pair, int half) {
  return flushed(std::bit_cast<float>(pair >> (16 * half) << 16));
}

/// A double holds the product exactly, and is wide enough that rounding the sum twice is harmless.
float fused_multiply_add(double a, double b, float sum) {
  return flushed(static_cast<float>(a * b + sum));
}

}  // namespace

void load_tile_config(const void* config) {
  std::array<std::uint8_t, 64> bytes{};
  std::memcpy(bytes.data(), config, bytes.size());
  release_tile_state();
  if (bytes[0] == 0) return;
  require(bytes[0] == 1, "the palette does not exist");
  for (int i = 1; i < 16; ++i) require(bytes[i] == 0, "the start row or a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int row_bytes = bytes[16 + 2 * tile] | bytes[17 + 2 * tile] << 8;
    const int rows = bytes[48 + tile];
    require((rows == 0) == (row_bytes == 0), "a tile has only one of its sizes");
    if (rows == 0) continue;
    require(tile < kTiles && rows <= kMaxRows && row_bytes <= 4 * kMaxColumns, "no such tile");
    tiles[tile] = {.rows = rows, .row_bytes = row_bytes};
  }
}

void release_tile_state() { tiles = {}; }

void zero_tile(int tile) { configured(tile).data = {}; }

void load_tile(int tile, const void* from, std::int64_t stride) {
  zero_tile(tile);
  auto& [rows, row_bytes, data] = configured(tile);
  for (int row = 0; row < rows; ++row) {
    std::memcpy(data[row].data(), static_cast<const std::byte*>(from) + row * stride, row_bytes);
  }
}

void store_tile(int tile, void* to, std::int64_t stride) {
  const auto& [rows, row_bytes, data] = configured(tile);
  for (int row = 0; row < rows; ++row) {
    std::memcpy(static_cast<std::byte*>(to) + row * stride, data[row].data(), row_bytes);
  }
}

void add_tile_product(int sums, int left, int right) {
  require(sums != left && sums != right && left != right, "a tile is given twice");
  Tile& c = configured(sums);
  const Tile& a = configured(left);
  const Tile& b = configured(right);
  require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
          "the tiles' shapes do not match");

  using Halves = std::array<std::array<float, kMaxColumns>, 2>;
  std::array<Halves, kMaxRows> b_numbers{};
  for (int pair = 0; pair < b.rows; ++pair) {
    for (int half = 0; half < 2; ++half) {
      for (int n = 0; n < kMaxColumns; ++n)
        b_numbers[pair][half][n] = number(b.data[pair][n], half);
    }
  }

  // The pairs' first and second numbers are summed apart, and meet before they join C.
  for (int m = 0; m < c.rows; ++m) {
    Halves parts{};
    for (int pair = 0; pair < b.rows; ++pair) {
      for (int half = 0; half < 2; ++half) {
        const float factor = number(a.data[m][pair], half);
        for (int n = 0; n < kMaxColumns; ++n) {
          parts[half][n] = fused_multiply_add(factor, b_numbers[pair][half][n], parts[half][n]);
        }
      }
    }
    for (int n = 0; n < c.row_bytes / 4; ++n) {
      const float old = flushed(std::bit_cast<float>(c.data[m][n]));
      c.data[m][n] =
          std::bit_cast<std::uint32_t>(flushed(old + flushed(parts[0][n] + parts[1][n])));
    }
  }
}

}  // namespace tileattn::cpu::test
