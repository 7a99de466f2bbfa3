#pragma once

#include "device/ptx/memory.cuh"
#include "device/shared/variant.hpp"
#include "device/tile/register_tile.cuh"

namespace tileattn::device {

/// The sum of a row's dQ over its blocks of kKeys keys. With `long_rows` it starts afresh after
/// every kLongRowKeys keys. Shorter rows have the same bits either way.
template <Variant kVariant, int kKeys, class Tile>
class LongSum {
 public:
  /// Behind an opaque address `storage` stays in memory, and leaves the loop its registers.
  explicit __forceinline__ LongSum(Tile& storage)
      : earlier_(kVariant.long_rows ? *ptx::opaque(&storage) : storage) {}

  /// Before each block is added to `sum`.
  __forceinline__ void next_block(Tile& sum) {
    if constexpr (kVariant.long_rows) {
      if (blocks_ > 0 && blocks_ % kBlocks == 0) [[unlikely]] {
        complete(sum);
        earlier_ = sum;
        sum.clear();
      }
      ++blocks_;
    }
  }

  __forceinline__ void complete(Tile& sum) const {
    if (kVariant.long_rows && blocks_ > kBlocks)
      for_each_entry<Tile>([&](int i, int j) { sum(i, j) += earlier_(i, j); });
  }

 private:
  static constexpr u32 kBlocks = kLongRowKeys / kKeys;

  Tile& earlier_;
  u32 blocks_ = 0;
};

}  // namespace tileattn::device
