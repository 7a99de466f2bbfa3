// Turns the codes of classified blocks into lists.
//
// Roles     A warp lists the blocks of one tile. Later warps each count the tiles that visit one
//           block. Each lane has a run of neighbours. There is no shared memory or barrier.
#pragma once

#include "device/shared/function_arguments.hpp"
#include "device/tile/number.cuh"
#include "device/tile/warp.cuh"

namespace tileattn::device {

class ListBlocks {
 public:
  using Arguments = ListArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    const int index = ptx::block_index() * (kThreads / 32) + static_cast<int>(warp());
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    if (index == 0 && lane() == 0) store_word(reinterpret_cast<char*>(arguments.slots_taken), 0);
    if (index < arguments.codes.rows) {
      list(arguments, index);
    } else if (index - arguments.codes.rows < arguments.columns) {
      count_visits(arguments, index - arguments.codes.rows);
    }
  }

 private:
  /// Calls f(n, code) for the lane's run of `count` blocks.
  /// index_of(n) is a block's among all codes.
  template <class IndexOf, class F>
  static __forceinline__ void for_each_own(const BlockCodes& codes, int count, IndexOf index_of,
                                           F f) {
    constexpr int kAtOnce = 8;
    const int run = ceil_div<u32>(count, 32);
    const int end = min_of<int>((lane() + 1) * run, count);
#pragma unroll 1
    for (int first = lane() * run; first < end; first += kAtOnce) {
      int found[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        found[n] = first + n < end ? static_cast<int>(ptx::load_bits<4>(
                                         codes.data + index_of(first + n) * sizeof(int)))
                                   : BlockCode::kHidden;
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        if (first + n < end) f(first + n, found[n]);
      }
    }
  }

  static __forceinline__ void list(const Arguments& arguments, int row) {
    const BlockCodes& codes = arguments.codes;
    const auto index_of = [&](int block) { return codes.index(row, block); };
    int count = 0;
    int run = 0;  // the place after the last partial block
    for_each_own(codes, codes.blocks, index_of, [&](int /*block*/, int code) {
      if (code == BlockCode::kHidden) return;
      ++count;
      if (code != BlockCode::kFull) run = count;
    });
    int place = sum_before_lane(count);
    run = max_before_lane(run > 0 ? place + run : 0);

    char* const entries = arguments.lists.list(0, row);
    const auto write = [&](int at, int block, int code) {
      ptx::store_global(entries + at * i64{sizeof(ListEntry)}, as_float(block), as_float(code));
    };
    for_each_own(codes, codes.blocks, index_of, [&](int block, int code) {
      if (code == BlockCode::kHidden) return;
      write(place++, block, code == BlockCode::kFull ? code - run : code);
      if (code != BlockCode::kFull) run = place;
    });
    if (lane() != 31) return;
    if (place == 0 && arguments.needs_an_entry) write(place++, 0, BlockCode::kEvaluate);
    write(-1, place, 0);
  }

  static __forceinline__ void count_visits(const Arguments& arguments, int column) {
    const BlockLists& lists = arguments.lists;
    const int grid = column / lists.blocks;
    const int block = column % lists.blocks;
    const auto index_of = [&](int tile) {
      return arguments.codes.index(grid * lists.tiles + tile, block);
    };
    int visits = 0;
    for_each_own(arguments.codes, lists.tiles, index_of,
                 [&](int /*tile*/, int code) { visits += int{code != BlockCode::kHidden}; });
    visits = sum_before_lane(visits);
    for_each_own(arguments.codes, lists.tiles, index_of, [&](int tile, int code) {
      store_word(lists.earlier_visits(grid, tile, block), visits);
      visits += int{code != BlockCode::kHidden};
    });
    if (lane() == 31) store_word(lists.earlier_visits(grid, lists.tiles, block), visits);
  }
};

}  // namespace tileattn::device
