// Under a mask or a bias, a Hopper kernel first computes a tile as if the hidden keys were clean.
// If the result has a NaN it computes the tile again, and this time clears them. Clearing them in
// every tile would cost from a tenth to all of the kernel's time.
#pragma once

#include "device/attention/visible_keys.cuh"
#include "device/ptx/bulk.cuh"
#include "device/ptx/warpgroup.cuh"
#include "device/shared/hopper_rules.hpp"
#include "device/tile/mailbox.cuh"
#include "device/tile/pipeline.cuh"

namespace tileattn::device::hopper {

inline constexpr int kLoggedJobs = 4;

/// The producer's last few jobs, each with a word for each consumer warp: whether it met a NaN.
template <class Job, int kWarps>
class RetryLog : public Ring<kLoggedJobs, sizeof(Job) + kWarps * sizeof(u32)> {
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

  /// Producer: for each job that is not a retry. A call of settle() must follow.
  __forceinline__ void add(const Job& job) const { store_message(this->stage(), job); }

  /// Producer: waits for the oldest job's result, and calls start(job) if it needs a retry.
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
    Job job = load_message<Job>(this->stage());
    job.is_retry = 1;
    start(job);
  }

  template <class Start>
  __forceinline__ void settle_all(Start start) {
#pragma unroll 1
    for (int left = kLoggedJobs - 1; left > 0; --left) settle(start);
  }

  /// Consumer: for each finished job.
  template <class Result>
  __forceinline__ void report(const Job& job, const Result& result, int warp) {
    if (job.is_retry != 0) return;
    const bool any = ptx::any_lane(has_nan(result));
    if (lane() == 0) ptx::store_shared(word_of(warp), u32{any});
    this->let_go();
    this->advance();
  }

  /// All consumers: in a retry, they wait for a tile of K or V and clear its hidden rows.
  template <Element kElement, Variant kVariant, class Layout, int kStages>
  static __forceinline__ void scrub(const Job& job, const ForwardProblem& problem,
                                    const Pipeline<Layout, kStages>& tiles, int first_key) {
    if (job.is_retry != 0) [[unlikely]] {
      const auto tile = job.tile.afresh();
      const MaskedKeys<kElement, kVariant, Layout::kRows, 32 * kWarps> hidden(
          problem, tile, ptx::afresh(first_key),
          {tile.first_query, tile.first_query + 16 * kWarps});
      hidden.clear(tiles.acquire());
      ptx::fence_shared_for_async();
      ptx::sync_named(1 + kWarps / 4, 32 * kWarps);
    }
  }

 private:
  [[nodiscard]] __forceinline__ u32 word_of(int warp) const {
    return this->stage() + sizeof(Job) + warp * sizeof(u32);
  }
};

}  // namespace tileattn::device::hopper
