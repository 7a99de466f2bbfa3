// What the producer and the consumers of the Hopper forward kernel agree on.
#pragma once

#include "device/kernels/sm90/forward_work.cuh"
#include "device/kernels/sm90/retry.cuh"
#include "device/kernels/sm90/roles.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
struct ForwardTraits : ForwardWork<kConfig, kVariant> {
  using Work = ForwardWork<kConfig, kVariant>;
  using Work::kDim, Work::kElement, Work::kIsDense, Work::kKeys, Work::kQueries, Work::kRetries,
      Work::kValueDim, Work::kWidens;
  using WorkTile = typename Work::WorkTile;

  static constexpr Element kOperand = element_of(kConfig);  ///< of the GEMMs
  static constexpr bool kIsFp8 = is_fp8(kConfig);
  static_assert(kIsFp8 == (kVariant.fp8 == Fp8::qkv));
  static constexpr int kConsumers = consumers(kConfig);
  static constexpr SharedPlan kShared = shared_plan(kConfig, kVariant.invariant);
  static constexpr bool kStoresByTma = stores_by_tma(kConfig, kVariant);
  static constexpr bool kOverlapsTiles = true;
  /// The warps that load K and V, so that the scheduler can find the next tile meanwhile. If there
  /// are none, it loads them itself.
  static constexpr int kLoaders = kVariant.paged || kWidens ? 3 - int{kIsFp8}
                                  : kIsDense || kRetries    ? 0
                                                            : 1;
  static constexpr bool kHasDemand = kLoaders > 0 && !kRetries;
  static constexpr int kLoaderThreads = kLoaders * (kVariant.scattered ? 32 : 1);
  /// The last warps of the producer's warpgroup, which transpose e4m3 values.
  static constexpr int kTransposers = kIsFp8 ? 3 - max_of(kLoaders, 1) : 0;
  /// Folded tiles have more coordinates than the producer has registers, most of all if it also
  /// loads, and scattered rows have more addresses. The consumers lend what they can spare.
  static constexpr int kLentRegisters = [] {
    if (kIsFp8 && kIsDense) return kConsumers > 2 ? 0 : 8;
    if (kVariant.listed && !kVariant.scattered) return kConsumers > 2 ? 0 : 8;
    if (!kVariant.folded && !kVariant.scattered) return kIsFp8 ? 8 : 0;
    if (kConsumers > 2) return kVariant.softcap || kVariant.alibi ? 0 : 8;
    if (kDim > 128) return kRetries && tile_registers(kConfig) <= 160 ? 16 : 8;
    return kVariant.dropout && !kRetries ? 8 : 16;
  }();

  /// Each consumer has its own ring of Q, so that the first to finish a tile need not wait for the
  /// others. But a folded Q is one box, whose heads cross from one consumer's rows to the next's.
  static constexpr int kQRings = kVariant.folded ? 1 : kConsumers;

  using QLayout = TileLayout<kOperand, kQueries / kQRings, kDim>;
  using VLayout = TileLayout<kOperand, kKeys, kValueDim>;
  using TransposedV = TileLayout<kOperand, kValueDim, kKeys>;
  using Staging = typename OneOf<kStoresByTma, TileLayout<kElement, 16, kValueDim>,
                                 StagingLayout<kElement, kDim>>::Type;
  using QPipeline = Pipeline<QLayout, kShared.q_stages>;

  using Retries = RetryLog<WorkTile, 4 * kConsumers>;

  /// Each thread has a copy, for its positions in the rings.
  struct Shared {
    Pipeline<TileLayout<kOperand, kKeys, kDim>, kConfig.stages> k{ptx::shared_memory(), barriers()};
    Pipeline<VLayout, kIsFp8 ? kShared.raw_stages : kConfig.stages> v{k.end(), k.barriers_end()};
    Pipeline<TransposedV, kIsFp8 ? kConfig.stages : 0> transposed_v{v.end(), v.barriers_end()};
    Mailbox<WorkTile> mailbox{barriers() + kBarrierBytes, transposed_v.barriers_end()};
    static_assert(Mailbox<WorkTile>::kBytes <= kMailboxBytes);
    Retries retries{barriers() - kRetryLogBytes,
                    barriers() + kBarrierBytes - Retries::kBarrierBytes};
    /// A loader asks for the next work tile. It has the barriers of the retries.
    Relay<1, 0> demand{0, barriers() + kBarrierBytes - Retries::kBarrierBytes};

    /// As the consumers read them.
    __forceinline__ auto& values() {
      if constexpr (kIsFp8) {
        return transposed_v;
      } else {
        return v;
      }
    }

    [[nodiscard]] __forceinline__ QPipeline q(int ring) const {
      return {transposed_v.end() + ring * QPipeline::kBytes,
              mailbox.barriers_end() + ring * QPipeline::kBarrierBytes};
    }

    [[nodiscard]] __forceinline__ SharedTile<Staging> staging(int consumer_warp) const {
      return {q(kQRings - 1).end() + consumer_warp * 16 * kShared.output_bytes};
    }

    /// Those of the warp's finished segments, which follow the rows of all warps.
    [[nodiscard]] __forceinline__ u32 segment_states(int consumer_warp) const {
      return staging(4 * kConsumers).address + consumer_warp * 16 * sizeof(SoftmaxState);
    }

    __forceinline__ void initialise(int cluster_size) const {
      constexpr int kWriters = kWidens ? kLoaders : max_of(kLoaderThreads, 1);
      k.initialise(4 * kConsumers * cluster_size, kWriters);
      transposed_v.initialise(4 * kConsumers, kTransposers);
      v.initialise((kIsFp8 ? kTransposers : 4 * kConsumers) * cluster_size, kWriters);
      mailbox.initialise(kWarpgroupThreads * kConsumers + kLoaderThreads + 32 * kTransposers);
      if constexpr (kHasDemand) demand.initialise(1);
      if constexpr (kRetries) retries.initialise();
#pragma unroll
      for (int ring = 0; ring < kQRings; ++ring) q(ring).initialise(4 * kConsumers / kQRings);
    }

    /// For all threads. No copy writes the last rows of a folded Q, but their scores take part in
    /// the softmax's votes.
    __forceinline__ void clear_spare_q(const Folding& folding) const {
      const int row = threads(kConfig) - 1 - static_cast<int>(ptx::thread_index());
      if (!Range{folding.rows(), kQueries}.holds(row)) return;
#pragma unroll
      for (int stage = 0; stage < kShared.q_stages; ++stage)
        clear_row(SharedTile<QLayout>{transposed_v.end() + stage * QLayout::kBytes}, row);
      ptx::fence_shared_for_async();
    }

    static __forceinline__ u32 barriers() {
      return ptx::shared_memory() + kShared.bytes - kMailboxBytes - kBarrierBytes;
    }
  };
};

}  // namespace tileattn::device::hopper
