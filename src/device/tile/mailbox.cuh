#pragma once

#include "device/ptx/memory.cuh"
#include "device/tile/ring.cuh"

namespace tileattn::device {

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
