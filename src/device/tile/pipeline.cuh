// A ring of shared tiles that one producer thread fills through TMA and consumer warps read.
//
// Each stage has two mbarriers: `full` ends a phase when a tile has arrived, and `empty` when every
// consumer warp has let go of it. Each thread keeps its own position in the ring.
#pragma once

#include "device/ptx/mbarrier.cuh"
#include "device/ptx/tma.cuh"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

template <class Layout, int kStages>
class Pipeline {
 public:
  static constexpr int kTileBytes = kStages * Layout::kBytes;
  static constexpr int kBarrierBytes = kStages * 16;

  __forceinline__ Pipeline(u32 tiles, u32 barriers) : tiles_(tiles), barriers_(barriers) {}

  [[nodiscard]] __forceinline__ u32 tiles_end() const { return tiles_ + kTileBytes; }
  [[nodiscard]] __forceinline__ u32 barriers_end() const { return barriers_ + kBarrierBytes; }

  /// For one thread, once.
  __forceinline__ void initialise(int consumer_warps) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_mbarrier(barriers_ + 16 * stage, 1);
      ptx::init_mbarrier(barriers_ + 16 * stage + 8, consumer_warps);
    }
  }

  /// Producer: waits for a free stage, and starts to fill it.
  __forceinline__ void load(const TensorMap& map, int row, int head, int sample) {
    ptx::wait_for_phase(empty(), parity_ ^ 1);
    ptx::arrive_expecting(full(), Layout::kBytes);
#pragma unroll
    for (int column = 0; column < Layout::kColumns; column += Layout::kPanelColumns) {
      ptx::load_box(tile() + Layout::offset(0, column), map, {column, row, 0, head, sample}, full());
    }
    advance();
  }

  /// Consumer: waits for the oldest tile that it has not released.
  [[nodiscard]] __forceinline__ SharedTile<Layout> acquire() const {
    ptx::wait_for_phase(full(), parity_);
    return {tile()};
  }

  /// Consumer: the whole warp has finished reading that tile.
  __forceinline__ void release() {
    if (lane() == 0) ptx::arrive(empty());
    advance();
  }

 private:
  [[nodiscard]] __forceinline__ u32 tile() const { return tiles_ + stage_ * Layout::kBytes; }
  [[nodiscard]] __forceinline__ u32 full() const { return barriers_ + 16 * stage_; }
  [[nodiscard]] __forceinline__ u32 empty() const { return full() + 8; }

  __forceinline__ void advance() {
    const bool wraps = stage_ == kStages - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

  u32 tiles_;
  u32 barriers_;
  u32 stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace tileattn::device
