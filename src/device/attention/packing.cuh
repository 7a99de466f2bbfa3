// A packed batch ends where its offsets first decrease, as at the unused tail of a fixed buffer.
// The sequences from there on are empty.
#pragma once

#include "device/shared/forward_arguments.hpp"
#include "device/tile/number.cuh"
#include "device/tile/warp.cuh"

namespace tileattn::device {

/// How many sequences come before the first decrease. `key_starts` may be null. For a whole warp.
template <bool kPeeks = false>
__forceinline__ int count_used(int batch_size, const PerSequence& starts,
                               const PerSequence& key_starts) {
  const auto decreases = [&](const PerSequence& offsets, int index) {
    const char* entry = offsets.data + index * offsets.stride;
    return load_index<kPeeks>(entry + offsets.stride, offsets.is_64_bit) <
           load_index<kPeeks>(entry, offsets.is_64_bit);
  };
  int used = batch_size;
#pragma unroll 2
  for (int index = static_cast<int>(lane()); index < batch_size; index += 32) {
    const bool of_queries = decreases(starts, index);
    const bool of_keys = key_starts.data != nullptr && decreases(key_starts, index);
    if (of_queries || of_keys) used = min_of(used, index);
  }
  return ptx::min_of_lanes(used);
}

/// The same for a problem of any batching. If it is packed, a whole warp must ask.
template <Variant kVariant>
__forceinline__ int used_sequences(const ForwardProblem& problem) {
  const Raggedness& ragged = problem.ragged;
  if constexpr (kVariant.batching != Batching::packed) return ragged.batch_size;
  if (ragged.used_sequences != nullptr) {
    return static_cast<int>(load_index<kVariant.peeks>(ragged.used_sequences, false));
  }
  if constexpr (kVariant.left_padded)  // those starts are no offsets
    return count_used<kVariant.peeks>(ragged.batch_size, ragged.query_starts, {});
  return count_used<kVariant.peeks>(ragged.batch_size, ragged.query_starts, ragged.key_starts);
}

}  // namespace tileattn::device
