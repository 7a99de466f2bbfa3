// FP8 sums keep only 13 bits, so the FP8 forward adds a row's keys in segments. The mean of those
// that have ended waits in fp16 in the warp's staging, which it just fills. Beside the rounding of
// P to e4m3, that of the mean does not show.
#pragma once

#include "device/attention/segments.cuh"

namespace tileattn::device::hopper {

template <class Output>
class Fp8Segments {
 public:
  using Place = SharedSegments<Output>;

  /// Takes over the segment that has ended, and leaves the output to be overwritten.
  template <class Softmax>
  __forceinline__ void add(Softmax& softmax, const Output& output, const Place& place) {
    if (!has_any_) {  // or a NaN that the staging holds would survive its factor of 0
#pragma unroll 1
      for (int n = 0; n < kChunks; ++n) place.set_fragment(n, {});
    }
    SoftmaxState states[kLaneRows];
    float of_new[kLaneRows];
    u32 of_old[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const auto rescale = merge(softmax, place, i, states[i]);
      const float mean = states[i].sum > 0 ? ptx::reciprocal(kLargestP * states[i].sum) : 0;
      of_new[i] = rescale.of_new * mean;
      of_old[i] = ptx::pack<Element::fp16>(rescale.of_old * mean, rescale.of_old * mean);
    }
#pragma unroll
    for (int n = 0; n < kChunks; ++n) {
      Chunk chunk = place.fragment(n);
      for_each_pair(n, chunk, [&](u32& pair, int i, int j) {
        const u32 own =
            ptx::pack<Element::fp16>(output(i, j) * of_new[i], output(i, j + 1) * of_new[i]);
        pair = ptx::fma_pairs<Element::fp16>(pair, of_old[i], own);
      });
      place.set_fragment(n, chunk);
    }
    place.set_states(states);
    has_any_ = true;
    softmax.restart_sums();
  }

  /// As in FinishedSegments.
  template <class Softmax, class MakePlace>
  __forceinline__ void hand_back(Softmax& softmax, Output& output, MakePlace make_place) {
    if (!has_any_) return;
    const Place place = make_place();
    SoftmaxState states[kLaneRows];
    SoftmaxState::Rescale rescales[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) rescales[i] = merge(softmax, place, i, states[i]);
#pragma unroll
    for (int n = 0; n < kChunks; ++n) {
      Chunk chunk = place.fragment(n);
      for_each_pair(n, chunk, [&](u32 pair, int i, int j) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          output(i, j + half) =
              rescales[i](ptx::unpack<Element::fp16>(pair, half), output(i, j + half));
      });
    }
    softmax.resume(states);
    has_any_ = false;
  }

 private:
  static constexpr int kLaneRows = Output::kLaneRows;
  static constexpr int kChunks = Output::kColumns / 16;
  static constexpr float kLargestP = largest_p(Element::e4m3);

  /// Gives the `state` of all segments, and the factors that make their output from the earlier
  /// ones' mean and the last one's output.
  template <class Softmax>
  __forceinline__ SoftmaxState::Rescale merge(const Softmax& softmax, const Place& place, int i,
                                              SoftmaxState& state) const {
    state = has_any_ ? place.state(i) : SoftmaxState{};
    const float earlier = kLargestP * state.sum;
    const auto rescale = state.merge(softmax.state_of(i), softmax.unit());
    return {rescale.of_old * earlier, rescale.of_new};
  }

  template <class F>
  static __forceinline__ void for_each_pair(int n, Chunk& chunk, F f) {
#pragma unroll
    for (int r = 0; r < 4; ++r) f(chunk.pairs[r], r % 2, 4 * n + r / 2 * 2);
  }

  bool has_any_ = false;
};

}  // namespace tileattn::device::hopper
