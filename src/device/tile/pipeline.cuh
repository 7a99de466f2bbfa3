// Tiles that one thread fetches through TMA.
#pragma once

#include "device/ptx/async_copy.cuh"
#include "device/ptx/bulk.cuh"
#include "device/ptx/tma.cuh"
#include "device/tile/ring.cuh"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

enum class Fetch {
  alone,
  once,       ///< alone, and no other block wants the tile
  multicast,  ///< into both blocks of the cluster
  by_peer,    ///< the cluster's other block multicasts it
};

/// Starts the copy of a tile, whose bytes count towards `barrier`.
template <class Layout>
__forceinline__ void load_tile(SharedTile<Layout> tile, const TensorMap& map, Corner corner,
                               u32 barrier, Fetch fetch = Fetch::alone) {
#pragma unroll
  for (int column = 0; column < Layout::kColumns; column += Layout::kPanelColumns) {
    const u32 panel = tile.address + Layout::offset(0, column);
    corner.column = column * Layout::kElementBytes / 2;  // a map counts 16 bits at a time
    if (fetch == Fetch::alone) ptx::load_box(panel, map, corner, barrier);
    if (fetch == Fetch::once) ptx::load_box_once(panel, map, corner, barrier);
    if (fetch == Fetch::multicast) ptx::multicast_box(panel, map, corner, barrier);
  }
}

/// For one thread: starts the copy the other way.
template <class Layout>
__forceinline__ void store_tile(const TensorMap& map, Corner corner, SharedTile<Layout> tile) {
#pragma unroll
  for (corner.column = 0; corner.column < Layout::kColumns;
       corner.column += Layout::kPanelColumns) {
    ptx::store_box(map, corner, tile.address + Layout::offset(0, corner.column));
  }
  ptx::commit_box_stores();
}

template <class Layout>
__forceinline__ void prefetch_tile(const TensorMap& map, Corner corner) {
#pragma unroll
  for (corner.column = 0; corner.column < Layout::kColumns;
       corner.column += Layout::kPanelColumns) {
    ptx::prefetch_box(map, corner);
  }
}

/// A ring of tiles that arrive through TMA.
template <class Layout, int kStages>
class Pipeline : public Ring<kStages, Layout::kBytes> {
 public:
  using Ring<kStages, Layout::kBytes>::Ring;

  /// Producer: waits for a free stage, and starts to fill as many `bytes` as the map's boxes have.
  __forceinline__ void load(const TensorMap& map, Corner corner, Fetch fetch = Fetch::alone,
                            u32 bytes = Layout::kBytes) {
    this->wait_until_empty();
    ptx::arrive_expecting(this->full(), bytes);
    load_tile(SharedTile<Layout>{this->stage()}, map, corner, this->full(), fetch);
    this->advance();
  }

  /// The same for one of several producers. Its part is a box of kBoxRows in every kRowStep rows.
  template <int kBoxRows, int kRowStep, int kBoxes>
  __forceinline__ void gather(const TensorMap& map, int first_row,
                              const Corner (&corners)[kBoxes]) {
    const int boxes = (Layout::kRows + kRowStep - 1 - first_row) / kRowStep;
    this->wait_until_empty();
    ptx::arrive_expecting(this->full(), boxes * (Layout::kBytes / Layout::kRows * kBoxRows));
    const auto part = SharedTile<Layout>{this->stage()}.from_row(first_row);
#pragma unroll
    for (int n = 0; n < kBoxes; ++n) {
      if (n < boxes) load_tile(part.from_row(n * kRowStep), map, corners[n], this->full());
    }
    this->advance();
  }

  /// The same for each thread that takes a part with cp.async, which copy(tile) starts.
  template <class Copy>
  __forceinline__ void fill(Copy copy) {
    copy(reserve());
    ptx::arrive_after_copies(this->full());
    this->advance();
  }

  /// For each of the threads that write a tile themselves: waits until the stage is free.
  [[nodiscard]] __forceinline__ SharedTile<Layout> reserve() const {
    this->wait_until_empty();
    return reserved();
  }
  [[nodiscard]] __forceinline__ SharedTile<Layout> reserved() const { return {this->stage()}; }

  /// For each of their warps.
  __forceinline__ void publish() {
    ptx::fence_shared_for_async();
    ptx::sync_warp();
    ptx::arrive_if(lane() == 0, this->full());
    this->advance();
  }

  /// For each of those warps too, if one of them is to load the tile instead.
  __forceinline__ void load_by_one(bool is_the_one, const TensorMap& map, Corner corner) {
    this->wait_until_empty();
    ptx::sync_warp();  // or the stage could be freed again before a lane has seen it free
    if (is_the_one && lane() == 0) {
      ptx::arrive_expecting(this->full(), Layout::kBytes);
      load_tile(reserved(), map, corner, this->full());
    }
    ptx::arrive_if(!is_the_one && lane() == 0, this->full());
    this->advance();
  }

  [[nodiscard]] __forceinline__ Pipeline in_step_with(const Pipeline& other) const {
    Pipeline moved = *this;
    moved.stage_ = other.stage_;
    moved.parity_ = other.parity_;
    return moved;
  }

  /// Consumer: waits for the tile of the stage that it is at.
  [[nodiscard]] __forceinline__ SharedTile<Layout> acquire() const {
    this->wait_until_full();
    return {this->stage()};
  }
};

/// A ring of runs of bytes that arrive by bulk copies.
template <int kStages, int kBytes>
class BulkRing : public Relay<kStages, kBytes> {
 public:
  using Relay<kStages, kBytes>::Relay;

  __forceinline__ void load(const char* from) {
    const u32 to = this->reserve();
    ptx::arrive_expecting(this->full(), kBytes);
    ptx::load_bulk(to, from, kBytes, this->full());
    this->advance();
  }
};

}  // namespace tileattn::device
