// A softmax that stops looking for maxima once its rows have proved flat.
//
// Finding the maxima and rescaling take 5 to 10% of the Hopper forward's time. They buy accuracy
// only where a few keys dominate a row. In a flat row no key does, so its running max may stay
// where it is. The sums, which are needed anyway, show if a later key stands out, and that block is
// then computed again. That needs S and P in registers at once.
#pragma once

#include "device/attention/softmax.cuh"

namespace tileattn::device::hopper {

template <Element kElement, class Scores>
class FlatSoftmax : public OnlineSoftmax<kElement, Scores::kLaneRows> {
  using Base = OnlineSoftmax<kElement, Scores::kLaneRows>;
  static constexpr int kLaneRows = Scores::kLaneRows;

 public:
  using Base::Base;
  using Probabilities = typename Base::template Probabilities<Scores>;

  /// After about so many `keys` with the exact max: whether the warp's rows are as flat as normal
  /// logits with a deviation of 1.1. Their sums, in which the largest P is 1, tell that. A lane's
  /// own sums serve, because the softmax has no time for shuffles.
  [[nodiscard]] __forceinline__ bool is_flat(float keys) const {
    const float least = ptx::fma(ptx::log2(keys), kGrowth, kLog2OfLeastSum);
    float margin = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      // Clipped, so that very flat rows do not make up for sharp ones.
      const float own = ptx::log2(this->lane_sum(i)) - least;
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
      limits_[i] = this->is_huge(i) ? 0 : ptx::max(this->lane_sum(i) * of_sum, 1);
  }

  /// Like update(), after set_limits(). keys() tells how many there are with this block.
  template <class Output, class Keys>
  __forceinline__ void update_flat(Scores& scores, Output& output, Probabilities& p, Keys keys) {
    this->find_shifts();
    const auto sums = this->exponentiate(scores, {0, Scores::kColumns}, Base::rounding_into(p));
    bool stands_out = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) stands_out |= !(sums.of_row[i] < limits_[i]);
    if (ptx::any_lane(stands_out)) [[unlikely]] {
      p = this->template update<false>(scores, output);
      set_limits(keys());
    } else {
      this->add(sums);
    }
  }

 private:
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
