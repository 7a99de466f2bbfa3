// What the producer and the consumers of the Hopper forward kernel agree on.
#pragma once

#include "device/attention/key_walk.cuh"
#include "device/attention/query_tile.cuh"
#include "device/kernels/sm90/retry.cuh"
#include "device/kernels/sm90/roles.cuh"

namespace tileattn::device::hopper {

template <auto kConfig, Variant kVariant>
struct ForwardTraits {
  static constexpr Element kElement = element_of(kConfig);
  static constexpr int kQueries = kConfig.B_r;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kValueDim = value_width(kDim, kVariant);
  static constexpr int kConsumers = consumers(kConfig);
  static constexpr bool kIsDense = kVariant.batching == Batching::dense;
  /// The kernel then runs beside the decode kernel, and the producer's whole warp finds each tile.
  static constexpr bool kJoinsDecode = kVariant.paged && kVariant.batching == Batching::packed;
  static constexpr int kLoaders = kVariant.paged ? 4 : 1;
  static constexpr bool kRetries = kVariant.hides_keys();
  static constexpr bool kMayMulticast = kConfig.cluster == 2 && kIsDense && !kRetries;
  /// Folded tiles have more coordinates than the producer has registers, and its spills are slow.
  static constexpr int kLentRegisters = kVariant.folded ? 8 : 0;

  using QLayout = TileLayout<kElement, kWarpgroupRows, kDim>;
  using Staging = StagingLayout<kElement, kDim>;
  using QPipeline = Pipeline<QLayout, q_stages(kConfig)>;

  /// On the way to the diagonal, ALiBi would make each block's scores outgrow the running max.
  static constexpr bool kStartsAtDiagonal = kVariant.alibi && !kVariant.causal;

  using Tile = QueryTile<kElement, kVariant>;
  using Walk = KeyWalk<kVariant, kKeys, kStartsAtDiagonal>;

  struct WorkTile : Walk {
    [[nodiscard]] __forceinline__ bool exists() const { return this->blocks.end > 0; }
    [[nodiscard]] __forceinline__ int first_key(int block) const {
      return block * kKeys - spare_keys(tile.own_sequence);
    }

    Tile tile;
    int is_retry = 0;
    int split = 0;
    int splits = 0;  ///< if the variant is folded
  };
  using Retries = RetryLog<WorkTile, 4 * kConsumers>;

  template <int kRows>
  static __forceinline__ int spare_rows(int length) {
    return kIsDense ? 0 : rows_before<kRows>(length);
  }
  /// Boxes in a cache must begin with their page, so there the consumers clear the ends of V.
  static __forceinline__ int spare_keys(const Sequence& sequence) {
    return kVariant.paged ? 0 : spare_rows<kKeys>(sequence.visible<kVariant>().end);
  }
  static_assert(!(kVariant.paged && (kStartsAtDiagonal || kRetries)));
  static_assert(!(kVariant.folded && (kIsDense || kJoinsDecode || kRetries)));
  static_assert(kIsDense || kVariant.windowed, "the spare keys need a mask");

  static __forceinline__ u32 cluster_size(const HopperForwardArguments& arguments) {
    return kMayMulticast && arguments.multicast != Multicast::none ? 2 : 1;
  }

  /// Each thread has a copy, for its positions in the rings.
  struct Shared {
    Pipeline<TileLayout<kElement, kKeys, kDim>, kConfig.stages> k{ptx::shared_memory(), barriers()};
    Pipeline<TileLayout<kElement, kKeys, kValueDim>, kConfig.stages> v{k.end(), k.barriers_end()};
    Mailbox<WorkTile> mailbox{barriers() + kBarrierBytes, v.barriers_end()};
    static_assert(Mailbox<WorkTile>::kBytes <= kMailboxBytes);
    Retries retries{barriers() - kRetryLogBytes,
                    barriers() + kBarrierBytes - Retries::kBarrierBytes};

    /// One for each consumer, so that the first to finish a tile need not wait for the others.
    [[nodiscard]] __forceinline__ QPipeline q(int consumer) const {
      return {v.end() + consumer * QPipeline::kBytes,
              mailbox.barriers_end() + consumer * QPipeline::kBarrierBytes};
    }

    [[nodiscard]] __forceinline__ SharedTile<Staging> staging(int consumer_warp) const {
      return {q(kConsumers - 1).end() + consumer_warp * Staging::kBytes};
    }

    __forceinline__ void initialise(int cluster_size) const {
      k.initialise(4 * kConsumers * cluster_size, kLoaders);
      v.initialise(4 * kConsumers * cluster_size, kLoaders);
      mailbox.initialise(kWarpgroupThreads * kConsumers + kLoaders - 1);
      if constexpr (kRetries) retries.initialise();
#pragma unroll
      for (int consumer = 0; consumer < kConsumers; ++consumer) q(consumer).initialise(4);
    }

    static __forceinline__ u32 barriers() {
      return ptx::shared_memory() + shared_bytes(kConfig) - kMailboxBytes - kBarrierBytes;
    }
  };
};

}  // namespace tileattn::device::hopper
