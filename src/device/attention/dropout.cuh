#pragma once

#include "device/attention/sample_head.cuh"
#include "device/tile/thread.cuh"

namespace tileattn::device {

/// Which of a warp's block of weights dropout keeps. Their gain is left to the caller.
template <class Scores>
class DropoutMask {
 public:
  template <Element kElement, Variant kVariant>
  __forceinline__ DropoutMask(const ForwardProblem& problem,
                              const SampleHead<kElement, kVariant>& head, int first_query,
                              int first_key)
      : rate_(problem.dropout),
        query_(first_query + Scores::row(0)),
        key_(first_key + Scores::column(0) + (head.kPacked ? 0 : head.first_key_row())) {
    if constexpr (kVariant.dropout) {
      draws_ = {ptx::load_bits<8>(problem.seed), static_cast<u32>(head.sample),
                static_cast<u32>(head.head)};
    }
  }

  [[nodiscard]] __forceinline__ bool keeps(int i, int j) const {
    return rate_.keeps(draws_(query_ + Scores::row(i, 0), key_ + Scores::column(j, 0)));
  }

 private:
  const DropoutRate& rate_;
  DropoutDraws draws_;
  u32 query_;
  u32 key_;
};

}  // namespace tileattn::device
