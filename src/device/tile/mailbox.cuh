#pragma once

#include "device/ptx/memory.cuh"
#include "device/tile/ring.cuh"

namespace tileattn::device {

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
template <class Message>
class Mailbox : public Ring<2, sizeof(Message)> {
 public:
  using Ring<2, sizeof(Message)>::Ring;

  __forceinline__ void send(const Message& message) {
    this->wait_until_empty();
    store_message(this->stage(), message);
    ptx::arrive(this->full());
    this->advance();
  }

  /// Each thread lets go for itself.
  __forceinline__ Message receive() {
    this->wait_until_full();
    const auto message = load_message<Message>(this->stage());
    this->let_go_singly();
    this->advance();
    return message;
  }
};

}  // namespace tileattn::device
