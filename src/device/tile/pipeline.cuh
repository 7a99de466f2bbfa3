// Tiles that one thread fetches through TMA.
#pragma once

#include "device/ptx/bulk.cuh"
#include "device/ptx/tma.cuh"
#include "device/tile/ring.cuh"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

enum class Fetch {
  alone,
  once,      ///< alone, and no other block wants the tile
  for_both,  ///< blocks of the cluster
  by_twin,
};

/// Starts the copy of a tile, whose bytes count towards `barrier`.
template <class Layout>
__forceinline__ void load_tile(SharedTile<Layout> tile, const TensorMap& map, Corner corner,
                               u32 barrier, Fetch fetch = Fetch::alone) {
#pragma unroll
  for (corner.column = 0; corner.column < Layout::kColumns;
       corner.column += Layout::kPanelColumns) {
    const u32 panel = tile.address + Layout::offset(0, corner.column);
    if (fetch == Fetch::alone) ptx::load_box(panel, map, corner, barrier);
    if (fetch == Fetch::once) ptx::load_box_once(panel, map, corner, barrier);
    if (fetch == Fetch::for_both) ptx::multicast_box(panel, map, corner, barrier);
  }
}

template <class Layout>
__forceinline__ void prefetch_tile(const TensorMap& map, Corner corner) {
#pragma unroll
  for (corner.column = 0; corner.column < Layout::kColumns;
       corner.column += Layout::kPanelColumns) {
    ptx::prefetch_box(map, corner);
  }
}

/// A ring of tiles that arrive through TMA. With kIsScrubbed, a warp may change each tile before
/// the consumers get it.
template <class Layout, int kStages, bool kIsScrubbed = false>
class Pipeline : public Ring<kStages, Layout::kBytes> {
  using Base = Ring<kStages, Layout::kBytes>;

 public:
  using Base::Base;

  [[nodiscard]] __forceinline__ u32 barriers_end() const {
    return Base::barriers_end() + (kIsScrubbed ? 8 * kStages : 0);
  }

  __forceinline__ void initialise(int readers, int writers = 1) const {
    Base::initialise(readers, kIsScrubbed ? 32 : writers);
#pragma unroll
    for (int stage = 0; kIsScrubbed && stage < kStages; ++stage) {
      ptx::init_mbarrier(Base::barriers_end() + 8 * stage, writers);
    }
  }
  /// Producer: waits for a free stage, and starts to fill it.
  __forceinline__ void load(const TensorMap& map, Corner corner, Fetch fetch = Fetch::alone) {
    this->wait_until_empty();
    ptx::arrive_expecting(landed(), Layout::kBytes);
    load_tile(SharedTile<Layout>{this->stage()}, map, corner, landed(), fetch);
    this->advance();
  }
  /// The same for one of several producers. Its share is a box of kBoxRows in every kRowStep rows.
  template <int kBoxRows, int kRowStep, int kBoxes>
  __forceinline__ void gather(const TensorMap& map, int first_row,
                              const Corner (&corners)[kBoxes]) {
    const int boxes = (Layout::kRows + kRowStep - 1 - first_row) / kRowStep;
    this->wait_until_empty();
    ptx::arrive_expecting(this->full(), boxes * (Layout::kBytes / Layout::kRows * kBoxRows));
    const auto share = SharedTile<Layout>{this->stage()}.from_row(first_row);
#pragma unroll
    for (int n = 0; n < kBoxes; ++n) {
      if (n < boxes) load_tile(share.from_row(n * kRowStep), map, corners[n], this->full());
    }
    this->advance();
  }

  [[nodiscard]] __forceinline__ Pipeline in_step_with(const Pipeline& other) const {
    Pipeline moved = *this;
    moved.stage_ = other.stage_;
    moved.parity_ = other.parity_;
    return moved;
  }

  /// The scrubbing warp: clears the `hidden` rows of the next tile.
  template <class Rows>
  __forceinline__ void scrub(const Rows& hidden) {
    if constexpr (kIsScrubbed) {
      ptx::wait_for_phase(landed(), this->parity_);
      hidden.clear(SharedTile<Layout>{this->stage()});
      ptx::fence_shared_for_async();
      ptx::arrive(this->full());
      this->advance();
    }
  }

  /// Consumer: waits for the tile of the stage that it is at.
  [[nodiscard]] __forceinline__ SharedTile<Layout> acquire() const {
    this->wait_until_full();
    return {this->stage()};
  }

 private:
  [[nodiscard]] __forceinline__ u32 landed() const {
    return kIsScrubbed ? Base::barriers_end() + 8 * this->stage_ : this->full();
  }
};

}  // namespace tileattn::device
