// The segments of a batch-invariant row in a tiled kernel. See device/shared/invariance.hpp.
#pragma once

#include "device/attention/softmax.cuh"
#include "device/shared/invariance.hpp"

namespace tileattn::device {

/// The merge of the segments that a warp has finished. Unless kIsUsed it does nothing.
template <bool kIsUsed, int kKeys, class Output>
class FinishedSegments {
 public:
  /// In chunks, which move in one instruction each.
  struct Storage {
    Chunk fragments[Output::kRows / 16][Output::kColumns / 8];
    SoftmaxState states[Output::kLaneRows];
  };

  /// Behind an opaque address `storage` stays in local memory, and leaves the loop its registers.
  explicit __forceinline__ FinishedSegments(Storage& storage)
      : merged_(kIsUsed ? ptx::opaque(&storage) : nullptr) {}

  /// Whether a walk backwards enters a segment with this block.
  static __forceinline__ bool begin_with(int block) {
    return kIsUsed && static_cast<u32>(block + 1) % segment_blocks(kKeys) == 0;
  }

  /// Takes over the segment that has ended, and starts the softmax and the output afresh.
  template <class Softmax>
  __forceinline__ void add(Softmax& softmax, Output& output) {
    const Partial all = with_last(softmax, output);
    for_each_fragment([&](int m, int n) {
      const auto& own = all.values.fragments[m][n];
      merged_->fragments[m][n] = {bits_of(own[0]), bits_of(own[1]), bits_of(own[2]),
                                  bits_of(own[3])};
    });
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) merged_->states[i] = all.states[i];
    has_any_ = true;
    softmax.restart();
    output.clear();
  }

  /// After the last block: gives the softmax and the output the merge of all segments.
  template <class Softmax>
  __forceinline__ void hand_back(Softmax& softmax, Output& output) {
    if (!kIsUsed || !has_any_) return;
    const Partial all = with_last(softmax, output);
    softmax.resume(all.states);
    output = all.values;
    has_any_ = false;
  }

 private:
  using Partial = PartialOutput<Output, Output::kLaneRows>;

  template <class Softmax>
  [[nodiscard]] __forceinline__ Partial with_last(const Softmax& softmax,
                                                  const Output& output) const {
    Partial all{output};
    softmax.finish_split(all);
    if (!has_any_) return all;
    SoftmaxState::Rescale rescales[Output::kLaneRows];
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      SoftmaxState state = merged_->states[i];
      rescales[i] = state.merge(all.states[i], softmax.unit());
      all.states[i] = state;
    }
    for_each_fragment([&](int m, int n) {
      const Chunk earlier = merged_->fragments[m][n];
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
      for (int n = 0; n < Output::kColumns / 8; ++n) f(m, n);
    }
  }

  Storage* merged_;
  bool has_any_ = false;
};

}  // namespace tileattn::device
