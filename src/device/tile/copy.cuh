// Moving tiles between global and shared memory, 16 bytes a thread and whole lines a warp.
#pragma once

#include "device/ptx/async_copy.cuh"
#include "device/tile/fp8.cuh"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

/// Extents that need no check.
struct Whole {
  static constexpr bool holds(int /*index*/) { return true; }
  static constexpr Whole from(int /*start*/) { return {}; }
};

template <class Extent>
inline constexpr bool kIsWhole = false;
template <>
inline constexpr bool kIsWhole<Whole> = true;

/// An extent that ends inside the tile.
struct Below {
  int end;
  [[nodiscard]] constexpr bool holds(int index) const { return index < end; }
  [[nodiscard]] constexpr bool covers(int count) const { return count <= end; }
  [[nodiscard]] constexpr Below from(int start) const { return {end - start}; }
};

/// The columns of a head, which need a check only if it may be narrower than its tile.
template <bool kNarrow>
constexpr auto columns_of(int dim) {
  if constexpr (kNarrow) {
    return Below{dim};
  } else {
    return Whole{};
  }
}

struct FoundRow {
  i64 offset;   ///< in bytes
  bool exists;  ///< otherwise zeros stand in
};

/// One thread's part of the first kRows rows of a tile that kThreads threads copy together.
///
/// Global memory may hold e4m3 for a 16-bit tile. Each chunk then arrives in the first half of its
/// place, and the thread that copied it must widen() it.
template <class Layout, int kRows, int kThreads, class Byte, Element kGlobal = Layout::kElement>
class TileCopy {
  static constexpr int kElementBytes = bytes_of(kGlobal);
  static constexpr int kThreadsPerRow = Layout::kPanelColumns / chunk_elements(kGlobal);

 public:
  static constexpr int kRowsPerPass = kThreads / kThreadsPerRow;
  static_assert(kRows % kRowsPerPass == 0 || kRowsPerPass > kRows);

  /// `corner` is the tile's first element in global memory.
  __forceinline__ TileCopy(SharedTile<Layout> tile, Byte* corner, i64 row_stride,
                           u32 thread = ptx::thread_index())
      : rank_(thread % kThreads),
        shared_(tile.cursor(first_row(), first_column())),
        global_(corner + first_row() * row_stride + first_column() * kElementBytes),
        row_stride_(row_stride) {}

  /// Moves the global side of the copy by some rows.
  __forceinline__ void move(int rows) { global_ += rows * row_stride_; }
  __forceinline__ void move_bytes(i64 bytes) { global_ += bytes; }

  /// Or the compiler may add the address's terms to each gathered row's offset one by one.
  __forceinline__ void keep_address() { global_ = ptx::opaque(global_); }

  /// Moves the shared side to another tile.
  __forceinline__ void set_tile(SharedTile<Layout> tile) { shared_.tile = tile.address; }

  /// Global to shared. What lies outside the extents is not read, and arrives as zeros.
  template <bool kAsync, class Rows, class Columns>
  __forceinline__ void load(Rows rows, Columns columns) const {
    for_each_chunk(rows, columns, [](u32 shared, Byte* global, bool exists) {
      if constexpr (!kAsync) {
        ptx::store_shared(shared, exists ? ptx::load_global(global) : Chunk{});
      } else if constexpr (!kIsWhole<Rows> || !kIsWhole<Columns>) {
        ptx::copy_async_or_zero(shared, global, exists);
      } else {
        ptx::copy_async(shared, global);
      }
    });
    if constexpr (kAsync) ptx::commit_copies();
  }

  /// The same, asynchronously, for a tile that nobody reads again.
  template <class Rows, class Columns>
  __forceinline__ void load_once(Rows rows, Columns columns) const {
    for_each_chunk(rows, columns, [](u32 shared, Byte* global, bool exists) {
      ptx::copy_once_or_zero(shared, global, exists);
    });
    ptx::commit_copies();
  }

  /// The same as those two for rows that lie anywhere, with a row stride of 0. find(pass, rest)
  /// gives the FoundRow of row pass + rest. `pass` is a constant.
  template <bool kAsync, bool kOnce = false, class Find, class Columns>
  __forceinline__ void gather(Find find, Columns columns) const {
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsPerPass) {
      if (kRowsPerPass > kRows && first_row() >= kRows) break;
      const FoundRow found = find(row, first_row());
      Byte* const own = global_ + found.offset;
#pragma unroll
      for (int column = 0; column < Layout::kColumns; column += Layout::kPanelColumns) {
        const bool exists = found.exists && columns.holds(first_column() + column);
        if constexpr (kOnce) {
          ptx::copy_once_or_zero(shared_.at(row, column), own + column * kElementBytes, exists);
        } else if constexpr (kAsync) {
          ptx::copy_async_or_zero(shared_.at(row, column), own + column * kElementBytes, exists);
        } else {
          ptx::store_shared(shared_.at(row, column),
                            exists ? ptx::load_global(own + column * kElementBytes) : Chunk{});
        }
      }
    }
    if constexpr (kAsync) ptx::commit_copies();
  }

  /// Once the thread's own copies have arrived.
  static __forceinline__ void widen(SharedTile<Layout> tile, u32 thread = ptx::thread_index()) {
    if constexpr (kGlobal != Layout::kElement) {
      const TileCopy own(tile, nullptr, 0, thread);
      if (kRowsPerPass > kRows && own.first_row() >= kRows) return;
      constexpr int kPanels = Layout::kColumns / Layout::kPanelColumns;
      constexpr int kChunks = ceil_div(kRows, kRowsPerPass) * kPanels;
      const auto place = [&](int n, int half) {
        return own.shared_.at(n / kPanels * kRowsPerPass,
                              n % kPanels * Layout::kPanelColumns + 8 * half);
      };
      constexpr int kAhead = min_of(kChunks, 4);
      Chunk bytes[kChunks];
#pragma unroll
      for (int n = -kAhead; n < kChunks; ++n) {
#pragma unroll
        for (int half = 0; n >= 0 && half < 2; ++half)
          ptx::store_shared(place(n, half), widen_half<Layout::kElement>(bytes[n], half));
        if (n + kAhead < kChunks) bytes[n + kAhead] = ptx::load_shared(place(n + kAhead, 0));
      }
    }
  }

  /// Shared to global, within the extents.
  template <class Rows, class Columns>
  __forceinline__ void store(Rows rows, Columns columns) const {
    for_each_chunk(rows, columns, [](u32 shared, Byte* global, bool exists) {
      const Chunk chunk = ptx::load_shared(shared);
      if (exists) ptx::store_global(global, chunk);
    });
  }

  /// The same for rows that lie anywhere, with a row stride of 0. find(row) gives a FoundRow.
  template <class Find, class Columns>
  __forceinline__ void scatter(Find find, Columns columns) const {
    static_assert(kRowsPerPass <= kRows && Layout::kColumns == Layout::kPanelColumns);
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsPerPass) {
      const FoundRow found = find(first_row() + row);
      const Chunk chunk = ptx::load_shared(shared_.at(row, 0));
      if (found.exists && columns.holds(first_column()))
        ptx::store_global(global_ + found.offset, chunk);
    }
  }

 private:
  /// The thread's, in each pass.
  [[nodiscard]] __forceinline__ int first_row() const {
    return static_cast<int>(rank_ / kThreadsPerRow);
  }

  [[nodiscard]] __forceinline__ int first_column() const {
    return static_cast<int>(rank_ % kThreadsPerRow * (kChunkBytes / kElementBytes));
  }

  template <class Rows, class Columns, class F>
  __forceinline__ void for_each_chunk(Rows rows, Columns columns, F f) const {
    if (kRowsPerPass > kRows && first_row() >= kRows) return;
    Byte* global = global_;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsPerPass) {
      const bool has_row = rows.holds(first_row() + row);
#pragma unroll
      for (int column = 0; column < Layout::kColumns; column += Layout::kPanelColumns) {
        f(shared_.at(row, column), global + column * kElementBytes,
          has_row && columns.holds(first_column() + column));
      }
      global = ptx::opaque(global + kRowsPerPass * row_stride_);
    }
  }

  u32 rank_;
  typename SharedTile<Layout>::Cursor shared_;
  Byte* global_;
  i64 row_stride_;
};

/// Rounds a warp's accumulator and writes it from `corner` on, within the extents. To leave in
/// whole lines it passes through `staging`, the warp's own, as many columns at a time as that has.
/// In place of their extent, `rows` may be a function that finds each, as for scatter().
template <class Tile, class Layout, class Rows, class Columns>
__forceinline__ void write_tile(const Tile& tile, SharedTile<Layout> staging, char* corner,
                                i64 row_stride, Rows rows, Columns columns, u32 own_lane) {
#pragma unroll
  for (int column = 0; column < Tile::kColumns; column += Layout::kColumns) {
    ptx::sync_warp();
    store_rounded(staging, tile, column);
    ptx::sync_warp();
    const TileCopy<Layout, Tile::kRows, 32, char> copy(
        staging, corner + column * Layout::kElementBytes, row_stride, own_lane);
    if constexpr (requires { rows(0); }) {
      copy.scatter(rows, columns.from(column));
    } else {
      copy.store(rows, columns.from(column));
    }
  }
}

}  // namespace tileattn::device
