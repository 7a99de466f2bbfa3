// What the warps of the fused Hopper backward kernel agree on.
#pragma once

#include "device/kernels/sm90/key_walk.cuh"

namespace tileattn::device::hopper {

template <BackwardConfig kConfig, Variant kVariant>
struct BackwardPlan : KeyWalk<kConfig, kVariant, fused_kv_stages(kConfig)> {
  using Walk = KeyWalk<kConfig, kVariant, fused_kv_stages(kConfig)>;

  static constexpr int kConsumers = kConfig.B_c / kWarpgroupRows;
  /// A piece is 64 rows of one step's contribution to dQ.
  static constexpr int kPiecesPerStep = kConfig.B_r / kWarpgroupRows;
  static constexpr int kSumRowBytes = kConfig.d_head * sizeof(float);
  static constexpr int kPieceBytes = kWarpgroupRows * kSumRowBytes;
  static_assert(kPiecesPerStep <= kConsumers);

  using DScoresLayout = TileLayout<kConfig.B_c, kConfig.B_r, true>;

  /// The pieces go to the consumers in turn. This follows one consumer's.
  class PieceDealer {
   public:
    explicit __forceinline__ PieceDealer(int consumer) : ahead_(consumer) {}

    /// Its piece of the next step, or -1.
    __forceinline__ int deal() {
      if constexpr (kPiecesPerStep == kConsumers) return ahead_;
      const bool is_due = ahead_ < kPiecesPerStep;
      const int piece = is_due ? ahead_ : -1;
      ahead_ += (is_due ? kConsumers : 0) - kPiecesPerStep;
      return piece;
    }

   private:
    int ahead_;
  };

  /// The barriers by which a buffer passes between a consumer and its courier. The first two end a
  /// phase for each piece.
  struct Desk {
    static constexpr int kBytes = 24;

    [[nodiscard]] __forceinline__ u32 vacated() const { return barriers; }
    [[nodiscard]] __forceinline__ u32 filled() const { return barriers + 8; }
    /// For a last contribution: the buffer holds the sum of the earlier ones.
    [[nodiscard]] __forceinline__ u32 fetched() const { return barriers + 16; }

    u32 buffer;
    u32 barriers;
  };

  struct Shared : Walk::template Shared<fused_shared_bytes(kConfig, fused_kv_stages(kConfig))> {
    Relay<2, DScoresLayout::kBytes> d_scores{this->inputs.end(), this->inputs.barriers_end()};

    [[nodiscard]] __forceinline__ Desk desk(int consumer) const {
      return {d_scores.end() + consumer * kPieceBytes,
              d_scores.barriers_end() + consumer * Desk::kBytes};
    }

    __forceinline__ void initialise() const {
      this->jobs.initialise((kWarpgroupThreads + 1) * kConsumers);
      this->k.initialise(4 * kConsumers);
      this->v.initialise(4 * kConsumers);
      this->inputs.initialise(kWarpgroupThreads * kConsumers);
      d_scores.initialise(4 * kPiecesPerStep, 4 * kConsumers);
#pragma unroll
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        ptx::init_mbarrier(desk(consumer).vacated(), 1);
        ptx::init_mbarrier(desk(consumer).filled(), kWarpgroupThreads);
        ptx::init_mbarrier(desk(consumer).fetched(), 1);
        ptx::arrive(desk(consumer).vacated());
      }
    }
  };
};

}  // namespace tileattn::device::hopper
