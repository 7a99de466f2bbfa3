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

/// The sum of the lower lanes' numbers.
__forceinline__ int sum_before_lane(int own) {
  int before = 0;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const int other = bit_cast<int>(ptx::shuffle_xor(as_float(own), bit));
    if ((lane() & bit) != 0) before += other;
    own += other;
  }
  return before;
}

/// The largest of the lower lanes' numbers and 0.
__forceinline__ int max_before_lane(int own) {
  int before = 0;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    const int other = bit_cast<int>(ptx::shuffle_xor(as_float(own), bit));
    if ((lane() & bit) != 0) before = max_of(before, other);
    own = max_of(own, other);
  }
  return before;
}

/// One of some items that lie end to end. size_of(index) gives their sizes, and 0 past the last.
struct Item {
  int index;
  int start;
};

/// Of items of which each lane has one, in order: the one that holds `position`.
__forceinline__ Item find_lane(int position, int size) {
  const bool is_earlier = sum_before_lane(size) + size <= position;
  return {ptx::sum_of_lanes(is_earlier ? 1 : 0), ptx::sum_of_lanes(is_earlier ? size : 0)};
}

/// The one that holds `position`. If none does, `count` and the sum of all.
template <class SizeOf>
__forceinline__ Item find_item(int position, int count, SizeOf size_of) {
  Item first{0, 0};
#pragma unroll 1
  for (; first.index < count; first.index += 32) {
    const int size = size_of(first.index + static_cast<int>(lane()));
    const int end = first.start + ptx::sum_of_lanes(size);
    if (position < end) {
      const auto [index, start] = find_lane(position - first.start, size);
      return {first.index + index, first.start + start};
    }
    first.start = end;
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
    total_ = ptx::sum_of_lanes(own_);
  }

  [[nodiscard]] __forceinline__ int total() const { return total_; }

  /// The first item of the run that holds `position`.
  [[nodiscard]] __forceinline__ Item near(int position) const {
    const auto [run, start] = find_lane(position, own_);
    return {run_ * run, start};
  }

 private:
  int run_;
  int own_ = 0;
  int total_;
};

}  // namespace tileattn::device
