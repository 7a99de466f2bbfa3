#pragma once

#include "device/attention/sequence_head.cuh"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// The factor of the probabilities that are kept.
template <Variant kVariant>
__forceinline__ float dropout_gain(const ForwardProblem& problem) {
  return kVariant.dropout ? problem.dropout.gain : 1;
}

/// Which entries of a warp's block of P dropout keeps. Their gain is left to the caller.
template <class Scores>
class DropoutMask {
 public:
  template <Element kElement, Variant kVariant>
  __forceinline__ DropoutMask(const ForwardProblem& problem,
                              const SequenceHead<kElement, kVariant>& head, int first_query,
                              int first_key)
      : rate_(problem.dropout),
        query_(first_query + Scores::row(0)),
        key_(first_key + Scores::column(0) + (head.kPacked ? 0 : head.first_key_row())) {
    if constexpr (kVariant.dropout) {
      draws_ = {ptx::load_bits<8>(problem.seed), static_cast<u32>(head.batch),
                static_cast<u32>(head.head)};
    }
  }

  [[nodiscard]] __forceinline__ bool keeps(int i, int j) const {
    return rate_.keeps(draws_(query_ + Scores::row(i, 0), key_ + Scores::column(j, 0)));
  }

  /// Zeroes the others, once they are rounded.
  __forceinline__ void apply_to(Operand<Scores::kRows, Scores::kColumns>& p) const {
    Operand<Scores::kRows, Scores::kColumns> kept_bits;
    kept_bits.fill_pairs([&](int i, int j) {
      return (keeps(i, j) ? 0xffffU : 0) | (keeps(i, j + 1) ? 0xffff0000U : 0);
    });
    p.fill([&](u32(&block)[4], int outer, int inner) {
#pragma unroll
      for (int r = 0; r < 4; ++r) block[r] &= kept_bits.blocks[outer / 16][inner / 16][r];
    });
  }

 private:
  const DropoutRate& rate_;
  DropoutDraws draws_;
  u32 query_;
  u32 key_;
};

}  // namespace tileattn::device
