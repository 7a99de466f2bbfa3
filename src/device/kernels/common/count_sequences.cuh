// Counts the used sequences of a large packed batch once, which spares every later block the same.
//
// Roles     One warp does it all. There is no shared memory or barrier.
#pragma once

#include "device/attention/packing.cuh"

namespace tileattn::device {

struct CountSequences {
  using Arguments = Raggedness;
  static constexpr int kThreads = 32;
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& ragged) {
    const int used = count_used(ragged.batch_size, ragged.query_starts, ragged.key_starts);
    if (lane() == 0) store_word(ragged.used_sequences, used);
  }
};

}  // namespace tileattn::device
