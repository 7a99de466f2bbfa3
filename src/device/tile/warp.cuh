// A thread's place in its warp, and the sums and searches that a warp makes together.
#pragma once

#include "device/ptx/kernel.cuh"
#include "device/ptx/warp.cuh"

namespace tileattn::device {

__forceinline__ u32 lane() { return static_cast<u32>(ptx::thread_index()) % 32; }

/// For code that runs rarely, whose addresses would otherwise take registers from a main loop.
__forceinline__ u32 lane_afresh() { return static_cast<u32>(ptx::thread_index_afresh()) % 32; }

/// The whole warp must ask at once. In return, what is derived from it costs no vector register.
__forceinline__ u32 warp() { return ptx::broadcast(static_cast<u32>(ptx::thread_index()) / 32); }

/// Gives each of kLanes neighbouring lanes the sum of their parts.
template <int kLanes>
__forceinline__ float sum_of_lanes(float part) {
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) part += ptx::shuffle_xor(part, bit);
  return part;
}

__forceinline__ int least_of_lanes(int own) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2)
    own = min_of(own, bit_cast<int>(ptx::shuffle_xor(as_float(own), bit)));
  return own;
}

struct WarpSum {
  int before;  ///< of the lower lanes
  int total;
};

__forceinline__ WarpSum sum_over_warp(int own) {
  WarpSum sum{0, own};
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const int other = bit_cast<int>(ptx::shuffle_xor(as_float(sum.total), bit));
    if ((lane() & bit) != 0) sum.before += other;
    sum.total += other;
  }
  return sum;
}

/// One of some items that lie end to end. size_of(index) gives their sizes, and 0 past the last.
struct Item {
  int index;
  int start;
};

/// The one that holds `position`. If none does, `count` and the sum of all.
template <class SizeOf>
__forceinline__ Item find_item(int position, int count, SizeOf size_of) {
  Item first{0, 0};
#pragma unroll 1
  for (; first.index < count; first.index += 32) {
    const int size = size_of(first.index + static_cast<int>(lane()));
    const WarpSum sum = sum_over_warp(size);
    if (position < first.start + sum.total) {
      const bool is_earlier = first.start + sum.before + size <= position;
      return {first.index + sum_over_warp(is_earlier ? 1 : 0).total,
              first.start + sum_over_warp(is_earlier ? size : 0).total};
    }
    first.start += sum.total;
  }
  return {count, first.start};
}

/// For a position that follows from the sum of all items. Each lane adds up a run of neighbours.
class ItemRuns {
 public:
  template <class SizeOf>
  __forceinline__ ItemRuns(int count, SizeOf size_of) : run_(ceil_div<u32>(count, 32)) {
#pragma unroll 1
    for (int n = 0; n < run_; ++n) own_ += size_of(static_cast<int>(lane()) * run_ + n);
    sum_ = sum_over_warp(own_);
  }

  [[nodiscard]] __forceinline__ int total() const { return sum_.total; }

  /// The first item of the run that holds `position`.
  [[nodiscard]] __forceinline__ Item near(int position) const {
    const bool is_earlier = sum_.before + own_ <= position;
    return {run_ * sum_over_warp(is_earlier ? 1 : 0).total,
            sum_over_warp(is_earlier ? own_ : 0).total};
  }

 private:
  int run_;
  int own_ = 0;
  WarpSum sum_;
};

}  // namespace tileattn::device
