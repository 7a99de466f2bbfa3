// Rings in shared memory that one producer thread fills and consumer warps read.
//
// Each stage has two mbarriers: `full` ends a phase when its contents have arrived, and `empty`
// when every consumer warp has let go of them. Each thread keeps its own position in a ring.
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/mbarrier.cuh"
#include "device/ptx/tma.cuh"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

template <int kStages, int kStageBytes>
class Ring {
 public:
  static constexpr int kBytes = kStages * kStageBytes;
  static constexpr int kBarrierBytes = kStages * 16;

  __forceinline__ Ring(u32 stages, u32 barriers) : stages_(stages), barriers_(barriers) {}

  [[nodiscard]] __forceinline__ u32 end() const { return stages_ + kBytes; }
  [[nodiscard]] __forceinline__ u32 barriers_end() const { return barriers_ + kBarrierBytes; }

  /// For one thread, once.
  __forceinline__ void initialise(int readers, int writers = 1) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_mbarrier(barriers_ + 16 * stage, writers);
      ptx::init_mbarrier(barriers_ + 16 * stage + 8, readers);
    }
  }

  /// Consumer: if `is_done`, the whole warp has finished reading the stage that it is at.
  __forceinline__ void let_go(bool is_done = true) const {
    ptx::arrive_if(is_done && lane() == 0, empty());
  }

  /// For a stage that threads read with plain loads: compute-sanitizer wants each of them to
  /// arrive.
  __forceinline__ void let_go_singly() const { ptx::arrive(empty()); }

  /// The same as the first for the producers of all `blocks` of the cluster.
  __forceinline__ void let_go_in_cluster(u32 blocks) const {
    if (lane() < blocks) ptx::arrive_in_block(empty(), lane());
  }

  __forceinline__ void advance() {
    const bool wraps = stage_ == kStages - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

  /// Producer: waits until the consumers have let go of everything.
  __forceinline__ void drain() {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      wait_until_empty();
      advance();
    }
  }

 protected:
  [[nodiscard]] __forceinline__ u32 stage() const { return stages_ + stage_ * kStageBytes; }
  [[nodiscard]] __forceinline__ u32 full() const { return barriers_ + 16 * stage_; }
  [[nodiscard]] __forceinline__ u32 empty() const { return full() + 8; }

  __forceinline__ void wait_until_full() const { ptx::wait_for_phase(full(), parity_); }
  __forceinline__ void wait_until_empty() const { ptx::wait_for_phase(empty(), parity_ ^ 1); }

  u32 stages_;
  u32 barriers_;
  u32 stage_ = 0;
  u32 parity_ = 0;
};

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

/// A ring of tiles that arrive through TMA.
template <class Layout, int kStages>
class Pipeline : public Ring<kStages, Layout::kBytes> {
 public:
  using Ring<kStages, Layout::kBytes>::Ring;

  /// Producer: waits for a free stage, and starts to fill it.
  __forceinline__ void load(const TensorMap& map, Corner corner, Fetch fetch = Fetch::alone) {
    this->wait_until_empty();
    ptx::arrive_expecting(this->full(), Layout::kBytes);
    load_tile(SharedTile<Layout>{this->stage()}, map, corner, this->full(), fetch);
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

  /// Consumer: waits for the tile of the stage that it is at.
  [[nodiscard]] __forceinline__ SharedTile<Layout> acquire() const {
    this->wait_until_full();
    return {this->stage()};
  }
};

/// A ring that consumer warps fill for each other.
template <int kStages, int kStageBytes>
class Relay : public Ring<kStages, kStageBytes> {
 public:
  using Ring<kStages, kStageBytes>::Ring;

  /// Writer: waits until the stage that it is at is free.
  [[nodiscard]] __forceinline__ u32 reserve() const {
    this->wait_until_empty();
    return this->stage();
  }

  /// Writer: the warp has stored its share.
  __forceinline__ void publish() {
    ptx::sync_warp();
    ptx::arrive_if(lane() == 0, this->full());
    this->advance();
  }

  /// The same for each thread, where the readers use plain loads.
  __forceinline__ void publish_singly() {
    ptx::arrive(this->full());
    this->advance();
  }

  [[nodiscard]] __forceinline__ u32 acquire() const {
    this->wait_until_full();
    return this->stage();
  }
};

/// A ring of small messages, each a whole number of chunks.
///
/// No byte of a message may be padding or left unset. ptxas can put an undefined part of a vector
/// in a register that the producer has given up, and the store is then an illegal instruction.
template <class Message>
class Mailbox : public Ring<2, sizeof(Message)> {
 public:
  using Ring<2, sizeof(Message)>::Ring;

  __forceinline__ void send(const Message& message) {
    const Words words{.message = message};
    this->wait_until_empty();
#pragma unroll
    for (int n = 0; n < kChunks; ++n) ptx::store_shared(chunk(n), words.chunks[n]);
    ptx::arrive(this->full());
    this->advance();
  }

  /// Each thread lets go for itself.
  __forceinline__ Message receive() {
    Words words{.chunks = {}};
    this->wait_until_full();
#pragma unroll
    for (int n = 0; n < kChunks; ++n) words.chunks[n] = ptx::load_shared(chunk(n));
    this->let_go_singly();
    this->advance();
    return words.message;
  }

 private:
  static constexpr int kChunks = sizeof(Message) / kChunkBytes;
  static_assert(sizeof(Message) % kChunkBytes == 0 && alignof(Message) == sizeof(u32));

  /// NVRTC 12.8 cannot bit_cast a struct.
  union Words {
    Message message;
    Chunk chunks[kChunks];
  };

  [[nodiscard]] __forceinline__ u32 chunk(int n) const { return this->stage() + n * kChunkBytes; }
};

}  // namespace tileattn::device
