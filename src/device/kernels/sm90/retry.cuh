// Under a mask or a bias, a Hopper kernel first computes a tile as if the hidden keys were clean.
// If the result has a NaN it computes the tile again, and this time clears them. Clearing them in
// every tile would cost from a tenth to all of the kernel's time.
#pragma once

#include "device/attention/visible_keys.cuh"
#include "device/ptx/bulk.cuh"
#include "device/shared/hopper_rules.hpp"
#include "device/tile/pipeline.cuh"

namespace tileattn::device::hopper {

inline constexpr int kLoggedTiles = 4;

/// The last few work tiles, each with a word for each consumer warp: whether it met a NaN.
template <class WorkTile, int kWarps>
class RetryLog : public Ring<kLoggedTiles, sizeof(WorkTile) + kWarps * sizeof(u32)> {
  using Base = typename RetryLog::Ring;
  static_assert(Base::kBytes <= kRetryLogBytes);

 public:
  using Base::Base;

  __forceinline__ void initialise() const {
    Base::initialise(kWarps);
#pragma unroll
    for (int at = 0; at < Base::kBytes; at += kChunkBytes) {
      ptx::store_shared(this->stages_ + at, Chunk{});
    }
  }

  /// Producer: for each work tile that is not a retry. A call of settle() must follow.
  __forceinline__ void add(const WorkTile& work) const { store_message(this->stage(), work); }

  /// Producer: waits for the oldest work tile's result, and calls start(work) if it needs a retry.
  template <class Start>
  __forceinline__ void settle(Start start) {
    this->advance();
    this->wait_until_empty();
    u32 verdicts = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp += 4) {
      for (const u32 word : ptx::load_shared(word_of(warp)).pairs) verdicts |= word;
    }
    if (verdicts == 0) [[likely]] {
      return;
    }
    WorkTile work = load_message<WorkTile>(this->stage());
    work.is_retry = 1;
    start(work);
  }

  template <class Start>
  __forceinline__ void settle_all(Start start) {
#pragma unroll 1
    for (int left = kLoggedTiles - 1; left > 0; --left) settle(start);
  }

  /// Consumer: for each finished work tile.
  template <class Result>
  __forceinline__ void report(const WorkTile& work, const Result& result, int warp) {
    if (work.is_retry != 0) return;
    const bool any = ptx::any_lane(has_nan(result));
    if (lane() == 0) ptx::store_shared(word_of(warp), u32{any});
    this->release();
    this->advance();
  }

  /// All consumers: in a retry, they wait for a tile of K or V and clear its hidden rows.
  template <Element kElement, Variant kVariant, class Layout, int kStages>
  static __forceinline__ void clear_hidden(const WorkTile& work, const ForwardProblem& problem,
                                           const Pipeline<Layout, kStages>& tiles, int first_key) {
    if (work.is_retry != 0) [[unlikely]] {
      clear_rows<kElement, kVariant, 32 * kWarps>(work, problem, tiles.acquire(), first_key,
                                                  16 * kWarps, 1 + kWarps / 4);
    }
  }

  /// For kThreads threads with a named `barrier`, and a work tile of so many `rows`.
  template <Element kElement, Variant kVariant, int kThreads, class Layout>
  static __forceinline__ void clear_rows(const WorkTile& work, const ForwardProblem& problem,
                                         SharedTile<Layout> keys, int first_key, int rows,
                                         int barrier) {
    auto tile = work.tile.afresh();
    // A folded tile has fewer heads and queries than these.
    const int heads = kVariant.folded ? problem.group.value() : 1;
    if constexpr (kVariant.folded) tile.head = tile.kv_head(problem) * heads;
    MaskedKeys<kElement, kVariant, Layout::kRows, kThreads>(
        problem, tile, ptx::afresh(first_key), {tile.first_query, tile.first_query + rows}, heads)
        .clear(keys);
    ptx::fence_shared_for_async();
    ptx::sync_named(barrier, kThreads);
  }

 private:
  [[nodiscard]] __forceinline__ u32 word_of(int warp) const {
    return this->stage() + sizeof(WorkTile) + warp * sizeof(u32);
  }
};

}  // namespace tileattn::device::hopper
