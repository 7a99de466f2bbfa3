// Rings in shared memory that producers fill and consumer warps read.
//
// Each stage has two mbarriers: `full` ends a phase when its contents have arrived, and `empty`
// when every consumer warp has released them. Each thread keeps its own position in a ring.
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/tile/warp.cuh"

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
  __forceinline__ void release(bool is_done = true) const {
    ptx::arrive_if(is_done && lane() == 0, empty());
  }

  /// For a stage that threads read with plain loads: compute-sanitizer wants each of them to
  /// arrive.
  __forceinline__ void release_per_thread() const { ptx::arrive(empty()); }

  /// The same as the first for the producers of all `blocks` of the cluster.
  __forceinline__ void release_in_cluster(u32 blocks) const {
    if (lane() < blocks) ptx::arrive_in_block(empty(), lane());
  }

  __forceinline__ void advance() {
    const bool wraps = stage_ == kStages - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

  /// Producer: waits until the consumers have released every stage.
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

  /// Writer: the warp has stored its part.
  __forceinline__ void publish() {
    ptx::sync_warp();
    ptx::arrive_if(lane() == 0, this->full());
    this->advance();
  }

  /// The same for each thread, where the readers use plain loads.
  __forceinline__ void publish_per_thread() {
    ptx::arrive(this->full());
    this->advance();
  }

  [[nodiscard]] __forceinline__ u32 acquire() const {
    this->wait_until_full();
    return this->stage();
  }
};

/// A message is a whole number of chunks, and no byte of it may be padding or left unset. ptxas can
/// put an undefined part of a vector in a register that the producer has given up, and the store is
/// then an illegal instruction.
///
/// It is a union because NVRTC 12.8 cannot bit_cast a struct.
template <class Message>
union MessageChunks {
  static constexpr int kCount = sizeof(Message) / kChunkBytes;
  static_assert(sizeof(Message) % kChunkBytes == 0 && alignof(Message) == sizeof(u32));

  Message message;
  Chunk chunks[kCount];
};

template <class Message>
__forceinline__ void store_message(u32 address, const Message& message) {
  const MessageChunks<Message> both{.message = message};
#pragma unroll
  for (int n = 0; n < MessageChunks<Message>::kCount; ++n)
    ptx::store_shared(address + n * kChunkBytes, both.chunks[n]);
}

template <class Message>
__forceinline__ Message load_message(u32 address) {
  MessageChunks<Message> both{.chunks = {}};
#pragma unroll
  for (int n = 0; n < MessageChunks<Message>::kCount; ++n)
    both.chunks[n] = ptx::load_shared(address + n * kChunkBytes);
  return both.message;
}

/// A ring of small messages.
template <class Message, int kStages = 2>
class Mailbox : public Ring<kStages, sizeof(Message)> {
 public:
  using Ring<kStages, sizeof(Message)>::Ring;

  __forceinline__ void send(const Message& message) {
    this->wait_until_empty();
    store_message(this->stage(), message);
    ptx::arrive(this->full());
    this->advance();
  }

  /// Each thread releases the message for itself.
  __forceinline__ Message receive() {
    this->wait_until_full();
    const auto message = load_message<Message>(this->stage());
    this->release_per_thread();
    this->advance();
    return message;
  }
};

}  // namespace tileattn::device
