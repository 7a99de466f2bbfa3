// Where a kernel lays its blocks over a sequence. A listed kernel's classifier must do the same.
#pragma once

#include "device/shared/backward_arguments.hpp"

namespace tileattn::device {

/// The point of a sequence that is also the edge of a block.
enum class Anchor {
  start,
  end,
  visible_end,  ///< of the keys that some query sees
  stats_end,    ///< as the RowStats, whose slots are larger than a block
};

/// TMA gives zeros outside an axis, and P = 0 would not cancel a NaN in a neighbour's rows. A map
/// can begin its row axis at any origin, but cannot end it just anywhere. So on Hopper the boxes
/// of a ragged sequence end with it, and the one that is not full is the first.
struct Alignment {
  static constexpr Alignment of_hopper_forward(Variant variant) {
    if (variant.batching == Batching::dense) return {};
    return {Anchor::end, variant.has_uncut_blocks() ? Anchor::start : Anchor::visible_end};
  }

  static constexpr Alignment of_hopper_backward(Variant variant, bool keeps_keys) {
    if (variant.batching == Batching::dense) return {};
    const Anchor of_packed = keeps_keys ? Anchor::stats_end : Anchor::end;
    return {variant.batching == Batching::packed ? of_packed : Anchor::start,
            keeps_keys ? Anchor::end : Anchor::visible_end};
  }

  /// How many rows of the first block lie before the sequence.
  template <int kRows>
  [[nodiscard]] constexpr int spare_queries(const Sequence& sequence) const {
    if (queries == Anchor::stats_end) return -sequence.queries & (StatsTable::kSlotRows - 1);
    return queries == Anchor::start ? 0 : rows_before<kRows>(sequence.queries);
  }

  template <int kRows, Variant kVariant>
  [[nodiscard]] constexpr int spare_keys(const Sequence& sequence) const {
    if (keys == Anchor::start) return 0;
    return rows_before<kRows>(keys == Anchor::end ? sequence.keys
                                                  : sequence.visible<kVariant>().end);
  }

  Anchor queries = Anchor::start;
  Anchor keys = Anchor::start;

 private:
  template <int kRows>
  static constexpr int rows_before(int length) {
    return static_cast<int>(round_up<u32>(max_of(length, 1), kRows)) - length;
  }
};

}  // namespace tileattn::device
