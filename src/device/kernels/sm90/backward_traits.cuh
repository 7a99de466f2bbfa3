// What the warps of the fused Hopper backward kernel agree on.
#pragma once

#include "device/kernels/sm90/query_walk.cuh"

namespace tileattn::device::hopper {

template <BackwardConfig kConfig, Variant kVariant>
struct BackwardTraits : QueryWalk<kConfig, kVariant, fused_kv_stages(kConfig)> {
  using Walk = QueryWalk<kConfig, kVariant, fused_kv_stages(kConfig)>;

  static constexpr int kConsumers = kConfig.B_c / kWarpgroupRows;
  /// A dQ chunk is 64 rows of one step's contribution to dQ.
  static constexpr int kChunksPerStep = kConfig.B_r / kWarpgroupRows;
  static constexpr int kSumRowBytes = kConfig.d_head * sizeof(float);
  static constexpr int kDqChunkBytes = kWarpgroupRows * kSumRowBytes;
  static_assert(kChunksPerStep <= kConsumers);

  using DScoresLayout = TileLayout<kConfig.element, kConfig.B_c, kConfig.B_r>;

  /// The chunks go to the consumers in turn. This follows one consumer's turns.
  class ChunkTurns {
   public:
    explicit __forceinline__ ChunkTurns(int consumer) : ahead_(consumer) {}

    /// Its chunk of the next step, or -1.
    __forceinline__ int next_chunk() {
      if constexpr (kChunksPerStep == kConsumers) return ahead_;
      const bool is_due = ahead_ < kChunksPerStep;
      const int chunk = is_due ? ahead_ : -1;
      ahead_ += (is_due ? kConsumers : 0) - kChunksPerStep;
      return chunk;
    }

   private:
    int ahead_;
  };

  /// The buffer that passes between a consumer and its dQ store warp, with its barriers. The first
  /// two end a phase for each chunk.
  struct DqBuffer {
    static constexpr int kBytes = 24;

    [[nodiscard]] __forceinline__ u32 vacated() const { return barriers; }
    [[nodiscard]] __forceinline__ u32 filled() const { return barriers + 8; }
    /// For a last contribution: the buffer holds the sum of the earlier ones.
    [[nodiscard]] __forceinline__ u32 fetched() const { return barriers + 16; }

    u32 address;
    u32 barriers;
  };

  struct Shared : Walk::template Shared<fused_shared_bytes(kConfig, fused_kv_stages(kConfig))> {
    Relay<2, DScoresLayout::kBytes> d_scores{this->inputs.end(), this->inputs.barriers_end()};

    [[nodiscard]] __forceinline__ DqBuffer dq_buffer(int consumer) const {
      return {d_scores.end() + consumer * kDqChunkBytes,
              d_scores.barriers_end() + consumer * DqBuffer::kBytes};
    }

    __forceinline__ void initialise() const {
      this->mailbox.initialise((kWarpgroupThreads + 1) * kConsumers);
      this->k.initialise(4 * kConsumers);
      this->v.initialise(4 * kConsumers);
      this->inputs.initialise(kWarpgroupThreads * kConsumers);
      d_scores.initialise(4 * kChunksPerStep, 4 * kConsumers);
#pragma unroll
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        ptx::init_mbarrier(dq_buffer(consumer).vacated(), 1);
        ptx::init_mbarrier(dq_buffer(consumer).filled(), kWarpgroupThreads);
        ptx::init_mbarrier(dq_buffer(consumer).fetched(), 1);
        ptx::arrive(dq_buffer(consumer).vacated());
      }
    }
  };
};

}  // namespace tileattn::device::hopper
