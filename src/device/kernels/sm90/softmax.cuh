// The online softmax of the Hopper forward. Two or three warps on a scheduler hide little latency,
// so it takes the steps of its base in another order, with the same bits.
//
// It also stops looking for maxima once its rows have proved flat. Finding the maxima and rescaling
// take 5 to 10% of the kernel's time, and buy accuracy only where a few keys dominate a row. In a
// flat row no key does, so its running max may stay where it is. The sums, which are needed anyway,
// show if a later key stands out, and that block is then computed again. That needs S and P in
// registers at once.
#pragma once

#include "device/attention/softmax.cuh"
#include "device/ptx/wgmma.cuh"

namespace tileattn::device::hopper {

/// In place of a function that waits for P V, if that GEMM has ended already.
struct PvHasEnded {};

template <Element kElement, class Scores>
class ForwardSoftmax : public OnlineSoftmax<kElement, Scores::kLaneRows> {
  using Base = OnlineSoftmax<kElement, Scores::kLaneRows>;
  using PerRow = typename Base::PerRow;
  static constexpr int kLaneRows = Scores::kLaneRows;
  static constexpr Range kAllColumns{0, Scores::kColumns};

 public:
  using Base::Base;
  using Factors = typename Base::Factors;
  using Probabilities = typename Base::template Probabilities<Scores>;

  template <bool kFirstBlock, class Output>
  __forceinline__ Probabilities update(Scores& scores, Output& output, Range live = kAllColumns) {
    const Factors factors = raise_max(scores, live);
    if constexpr (!kFirstBlock) factors.apply_where_due(output);
    return Base::probabilities(scores, live);
  }

  /// The first half of update(). The output must get the factors before this block adds to it.
  __forceinline__ Factors raise_max(Scores& scores, Range live = kAllColumns) {
    const PerRow old = this->max_;
    follow(scores, live, [&](const PerRow& own) {
      if (this->may_be_huge(own)) this->subtract_huge_maxima(scores);
    });
    Factors factors;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      factors.is_due[i] = ptx::any_lane(this->max_[i] > old[i]);
      factors.factors[i] = this->rescale_sum(i, old[i]);
    }
    return factors;
  }

  /// The second half. await_pv() must wait for the GEMM that adds the last P V to the `output`.
  template <class Output, class Await>
  __forceinline__ Probabilities probabilities(const Scores& scores, const Output& output,
                                              Await await_pv) {
    Probabilities p;
    this->add(exponentiate_into(p, scores, output, await_pv));
    return p;
  }

  /// After about so many `keys` with the exact max: whether the warp's rows are as flat as normal
  /// logits with a deviation of 1.1. Their sums, in which the largest P is 1, tell that. A lane's
  /// own sums serve, because the softmax has no time for shuffles.
  [[nodiscard]] __forceinline__ bool is_flat(float keys) const {
    const float least = ptx::fma(ptx::log2(keys), kGrowth, kLog2OfLeastSum);
    float margin = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      // Clipped, so that very flat rows do not make up for sharp ones.
      const float own = ptx::log2(this->lane_sum(i)) - log2_of_largest_p(kElement) - least;
      margin += own < kMostMargin ? ptx::max(own, -kMostDeficit) : kMostMargin;
    }
    return ptx::sum_of_lanes(static_cast<int>(256 * margin)) > 0;
  }

  /// Fixes the sums at which a block stands out. No key below 1 is a new max.
  __forceinline__ void set_limits(float keys) {
    const float of_sum = 4 * (Scores::kLaneColumns + kLead) * ptx::reciprocal(keys);
    this->find_shifts();
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      limits_[i] = this->is_huge(i) ? 0
                   : kIsFp8         ? kLargestE4m3
                                    : ptx::max(this->lane_sum(i) * of_sum, 1);
  }

  /// e4m3 ends just above the largest P, so for flat rows the running max moves beyond the
  /// `scores`. It moves by a power of two, and thus their largest P stays exact.
  __forceinline__ Factors make_room(const Scores& scores) {
    constexpr float kLog2OfRoom = 6;
    const float room = kLog2OfRoom * ptx::reciprocal(this->unit());
    const PerRow old = this->max_;
#pragma unroll
    for (float& max : this->max_.of_row) max -= room;
    follow(scores, kAllColumns, [](const PerRow& /*own*/) {});
    Factors factors;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      this->max_[i] = ptx::max(old[i], this->max_[i] + room);
      factors.factors[i] = this->rescale_sum(i, old[i]);
    }
    return factors;
  }

  /// Like update(), after set_limits(). keys() tells how many there are with this block.
  template <class Output, class Await, class Keys>
  __forceinline__ Probabilities update_flat(Scores& scores, Output& output, Await await_pv,
                                            Keys keys) {
    this->find_shifts();
    Probabilities p;
    const PerRow sums = exponentiate_into(p, scores, output, await_pv);
    bool stands_out = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) stands_out |= !(sums[i] < limits_[i]);
    if (ptx::any_lane(stands_out)) [[unlikely]] {
      if constexpr (kIsFp8) make_room(scores).apply(output);
      p = update<false>(scores, output);
      set_limits(keys());
    } else {
      this->add(sums);
    }
    return p;
  }

 private:
  static constexpr bool kIsFp8 = kElement == Element::e4m3;

  /// Raises the running max to the quad's scores. If any lane's own maxima may be negative or huge,
  /// calls if_odd() with them.
  template <class F>
  __forceinline__ void follow(const Scores& scores, Range live, F if_odd) {
    const PerRow old = this->max_;
    // The shuffles come before the vote on their inputs, so that the two take their time together.
    if (!Base::template kTriesIntegers<Scores> || this->are_odd(follow_as<true>(scores, live)))
        [[unlikely]] {
      this->max_ = old;
      if_odd(follow_as<false>(scores, live));
    }
  }

  template <bool kAsIntegers>
  __forceinline__ PerRow follow_as(const Scores& scores, Range live) {
    const PerRow own = this->template own_maxima<kAsIntegers>(scores, live);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) this->max_[i] = reduce_quad(own[i], Base::kMax);
    this->find_shifts();
    return own;
  }

  /// Gives the lane's sums. Nothing can be rounded while P V still reads the last P. So the wait
  /// falls within the second slice of the exponentials, and the later ones hide the rounding.
  template <class Output, class Await>
  __forceinline__ PerRow exponentiate_into(Probabilities& p, const Scores& scores,
                                           const Output& output, Await await_pv) {
    Scores unrounded;
    PerRow sums = Base::empty_sums();
    float first_sum = 0;
    Scores::for_each_slice([&](Range slice) {
      this->exponentiate(scores, slice, sums, [&](int i, int j, float first, float second) {
        unrounded(i, j) = first;
        unrounded(i, j + 1) = second;
      });
      if constexpr (requires { await_pv(); }) {
        if (slice.begin == 0) ptx::wait_no_sooner_than(first_sum = sums[0] + sums[1]);
        if (slice.end != min_of(2 * Scores::kSliceColumns, Scores::kColumns)) return;
        await_pv();
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i)
          this->shift_[i] = ptx::after_wait_for(output(i, 0), this->shift_[i], first_sum);
      }
    });
    p = to_operand<kElement>(unrounded);
    return sums;
  }

  // A lane's sum in such a row is about 0.08 · keys^0.72.
  static constexpr float kGrowth = 0.72F;
  static constexpr float kLog2OfLeastSum = -3.68F;
  static constexpr float kMostMargin = 0.6F;
  static constexpr float kMostDeficit = 16;
  /// A key stands out with so many times the mean P. Few in ten million of those logits do.
  static constexpr float kLead = 200;

  float limits_[kLaneRows];  // of a lane's sum over one block
};

}  // namespace tileattn::device::hopper
