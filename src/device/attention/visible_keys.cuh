// Keys that no query of their sequence sees may hold anything, and a probability of 0 would not
// cancel a NaN. So zeros stand in for them wherever they would enter a GEMM's sum.
#pragma once

#include "device/attention/sample_head.cuh"
#include "device/shared/tensor_map.hpp"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

/// Which rows of a tile of K or V are visible. It serves as a TileCopy's extent.
template <Element kElement, Variant kVariant>
class VisibleKeys {
 public:
  /// The tile serves that many query `heads`, from that of `sample` on.
  __forceinline__ VisibleKeys(const ForwardProblem& problem,
                              const SampleHead<kElement, kVariant>& sample, int first_key,
                              int heads = 1)
      : problem_(problem),
        by_position_(sample.sequence(problem).template visible<kVariant>().from(first_key)),
        sample_(sample.sample),
        heads_{sample.head, sample.head + heads},
        first_column_(sample.first_key_row() + first_key) {}

  [[nodiscard]] __forceinline__ bool holds(int row) const {
    if (row >= by_position_.end || (kVariant.windowed && row < by_position_.begin)) return false;
    bool is_seen = !kVariant.hides_keys;
#pragma unroll 1
    for (int head = heads_.begin; !is_seen && head < heads_.end; ++head) {
      is_seen = is_kept(head, first_column_ + row);
    }
    return is_seen;
  }

  /// Whether holds() is true of the first `rows`, as far as that is known without a load.
  [[nodiscard]] __forceinline__ bool covers(int rows) const {
    return !kVariant.hides_keys &&
           by_position_.covers({kVariant.windowed ? 0 : by_position_.begin, rows});
  }

 private:
  [[nodiscard]] __forceinline__ bool is_kept(int head, int column) const {
    const auto entry = [&](const PerScore& operand) {
      return operand.rows.at(sample_, head, 0) + column * operand.key_stride;
    };
    bool keeps = true;
    if (kVariant.mask != Mask::none && problem_.mask.rows.row_stride == 0) {
      keeps = ptx::load_bits<1>(entry(problem_.mask)) != 0;
    }
    if (kVariant.bias != Bias::none && problem_.bias.rows.row_stride == 0) {
      keeps &= load_number<kElement>(entry(problem_.bias), kVariant.bias == Bias::fp32) !=
               -ptx::infinity();
    }
    return keeps;
  }

  const ForwardProblem& problem_;
  Range by_position_;
  int sample_;
  Range heads_;
  int first_column_;
};

/// Where TMA finds the keys from `first_key` on. Those before the visible ones have negative rows,
/// and so arrive as zeros.
template <Element kElement, Variant kVariant>
__forceinline__ Corner corner_of_keys(const ForwardProblem& problem,
                                      const SampleHead<kElement, kVariant>& sample, int first_key) {
  const int hidden = sample.sequence(problem).template visible<kVariant>().begin;
  return {0, first_key - hidden, sample.first_key_row() + hidden, sample.kv_head(problem),
          sample.batch_entry()};
}

/// The hidden rows of a tile that has arrived whole, for one warp to clear. It starts its loads
/// when it is made, so make it early.
template <int kRows>
class HiddenRows {
 public:
  template <class Visible>
  explicit __forceinline__ HiddenRows(const Visible& visible) {
#pragma unroll
    for (int n = 0; n < ceil_div(kRows, 32); ++n) {
      const int row = 32 * n + static_cast<int>(lane());
      bits_ |= u32{row < kRows && !visible.holds(row)} << n;
    }
  }

  template <class Layout>
  __forceinline__ void clear(SharedTile<Layout> tile) const {
#pragma unroll 1
    for (u32 n = 0; bits_ >> n != 0; ++n) {
      if ((bits_ >> n & 1) != 0) clear_row(tile, 32 * n + lane());
    }
  }

 private:
  u32 bits_ = 0;
};

}  // namespace tileattn::device
