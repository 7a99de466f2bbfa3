#pragma once

#include "device/shared/tensor.hpp"

namespace tileattn::device {

/// Indices, angles or scales, with one axis or two. Strides count bytes.
struct AppendTable {
  const char* data;  ///< null if it is not given
  i64 row_stride;
  i64 column_stride;
  bool is_wide;  ///< int64 rather than int32, or fp32 rather than 16 bits

  [[nodiscard]] constexpr const char* at(i64 row, i64 column) const {
    return data + (row * row_stride + column * column_stride);
  }
};

struct AppendScale {
  AppendTable table;  ///< by request and KV head
  float number;       ///< if there is no table
};

/// A token in k and v, or in the caches, where `outer` is its page rather than its request.
struct AppendPlace {
  template <class Byte>
  [[nodiscard]] constexpr Byte* in(const Tensor<Byte>& tensor, int head) const {
    return tensor.at(0, head, 0) + (outer * tensor.batch_stride + row * tensor.row_stride);
  }

  i64 outer;
  i64 row;
};

struct AppendArguments {
  static constexpr int kThreads = 256;

  Tensor<const char> k, v;
  Tensor<char> k_cache, v_cache;
  AppendTable lengths, page_table, cu_seqlens, cos, sin;
  AppendTable slots;      ///< with these there are no lengths, pages or offsets to read
  AppendTable positions;  ///< nor with these, with which each token keeps its place
  AppendScale k_scale, v_scale;

  i64 batch;
  i64 tokens;            ///< of all requests
  i64 new_tokens;        ///< of each, unless they are packed
  i64 tokens_per_sweep;  ///< what the whole grid takes at once
  int tokens_per_block;
  Divisor threads_per_token;

  // These are the chunks of the caches.
  int chunks_per_token;
  Divisor chunks_per_head;  ///< those of the key, then those of the value
  int chunks_per_key;

  i64 capacity;  ///< of a request or, with slots, of the cache
  i64 rotary_positions;
  int pages;
  Divisor page_size;  ///< with a page table
  i64 slots_per_page;

  int rotary_pairs;
  bool interleaved;
};

}  // namespace tileattn::device
