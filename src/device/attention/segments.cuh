// The segments of a batch-invariant row in a tiled kernel. See device/shared/invariance.hpp.
#pragma once

#include "device/attention/softmax.cuh"
#include "device/shared/invariance.hpp"

namespace tileattn::device {

/// A place for a warp's merge of segments, in local memory. Fragments move in one instruction each.
template <class Output>
class LocalSegments {
 public:
  struct Storage {
    Chunk fragments[Output::kRows / 16 * Output::kColumns / 8];
    SoftmaxState states[Output::kLaneRows];
  };

  /// Behind an opaque address `storage` stays in memory, and leaves the loop its registers.
  explicit __forceinline__ LocalSegments(Storage& storage) : storage_(ptx::opaque(&storage)) {}

  [[nodiscard]] __forceinline__ Chunk fragment(int n) const { return storage_->fragments[n]; }
  [[nodiscard]] __forceinline__ SoftmaxState state(int i) const { return storage_->states[i]; }
  __forceinline__ void set_fragment(int n, Chunk chunk) const { storage_->fragments[n] = chunk; }
  __forceinline__ void set_states(const SoftmaxState (&states)[Output::kLaneRows]) const {
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) storage_->states[i] = states[i];
  }

 private:
  Storage* storage_;
};

/// The same in shared memory. Keys flush local memory out of the L2, so a merge there waits long.
template <class Output>
struct SharedSegments {
  [[nodiscard]] __forceinline__ Chunk fragment(int n) const { return ptx::load_shared(at(n)); }
  [[nodiscard]] __forceinline__ SoftmaxState state(int i) const {
    SoftmaxState loaded;
    ptx::load_shared(state_at(i), loaded.max, loaded.sum);
    return loaded;
  }
  __forceinline__ void set_fragment(int n, Chunk chunk) const { ptx::store_shared(at(n), chunk); }
  __forceinline__ void set_states(const SoftmaxState (&all)[Output::kLaneRows]) const {
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      if (own % 4 == 0) ptx::store_shared(state_at(i), all[i].max, all[i].sum);
    }
    ptx::sync_warp();
  }

  [[nodiscard]] __forceinline__ u32 at(int n) const {
    return fragments + (32 * n + own) * kChunkBytes;
  }
  [[nodiscard]] __forceinline__ u32 state_at(int i) const {
    return states + Output::row(i, own) * sizeof(SoftmaxState);
  }

  u32 fragments;
  u32 states;
  u32 own = lane_afresh();
};

/// The merge of the segments that a warp has finished. Unless kIsUsed it does nothing.
template <bool kIsUsed, int kKeys, class Output>
class FinishedSegments {
 public:
  /// Whether the walk enters a segment with this block, which is not its first.
  static __forceinline__ bool begin_with(const auto& walk, int block) {
    return kIsUsed && walk.enters_run(block, segment_blocks(kKeys));
  }

  /// Takes over the segment that has ended, and starts the softmax and the output afresh.
  template <class Softmax, class Place>
  __forceinline__ void add(Softmax& softmax, Output& output, const Place& place) {
    const Partial all = with_last(softmax, output, place);
    for_each_fragment([&](int index, int m, int n) {
      const auto& own = all.values.fragments[m][n];
      place.set_fragment(index,
                         {bits_of(own[0]), bits_of(own[1]), bits_of(own[2]), bits_of(own[3])});
    });
    place.set_states(all.states);
    has_any_ = true;
    softmax.restart();
    output.clear();
  }

  /// After the last block: gives the softmax and the output the merge of all segments.
  /// A place that was made in vain would keep its storage on the stack with NVRTC 12.1.
  template <class Softmax, class MakePlace>
  __forceinline__ void hand_back(Softmax& softmax, Output& output, MakePlace make_place) {
    if (!kIsUsed || !has_any_) return;
    const Partial all = with_last(softmax, output, make_place());
    softmax.resume(all.states);
    output = all.values;
    has_any_ = false;
  }

 private:
  using Partial = PartialOutput<Output, Output::kLaneRows>;

  template <class Softmax, class Place>
  [[nodiscard]] __forceinline__ Partial with_last(const Softmax& softmax, const Output& output,
                                                  const Place& place) const {
    Partial all{output};
    softmax.finish_split(all);
    if (!has_any_) return all;
    SoftmaxState::Rescale rescales[Output::kLaneRows];
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      SoftmaxState state = place.state(i);
      rescales[i] = state.merge(all.states[i], softmax.unit());
      all.states[i] = state;
    }
    for_each_fragment([&](int index, int m, int n) {
      const Chunk earlier = place.fragment(index);
      auto& own = all.values.fragments[m][n];
#pragma unroll
      for (int r = 0; r < 4; ++r)
        own[r] = rescales[2 * m + r / 2](as_float(earlier.pairs[r]), own[r]);
    });
    return all;
  }

  template <class F>
  static __forceinline__ void for_each_fragment(F f) {
#pragma unroll
    for (int m = 0; m < Output::kRows / 16; ++m) {
#pragma unroll
      for (int n = 0; n < Output::kColumns / 8; ++n) f(m * (Output::kColumns / 8) + n, m, n);
    }
  }

  bool has_any_ = false;
};

}  // namespace tileattn::device
