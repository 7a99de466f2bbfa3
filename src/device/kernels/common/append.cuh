// Copies new keys and values into a cache, and applies RoPE to the keys on the way.
//
// Roles     Each thread finds the place of its token, and moves some of that token's 16-byte
//           chunks. There is no shared memory or barrier.
#pragma once

#include "device/attention/packing.cuh"
#include "device/shared/append_arguments.hpp"

namespace tileattn::device {

template <Element kElement>
struct Append {
  using Arguments = AppendArguments;

  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    const AppendTable& offsets = arguments.cu_seqlens;
    const int used = offsets.data == nullptr
                         ? 0
                         : count_used(static_cast<int>(arguments.batch),
                                      {offsets.data, offsets.row_stride, offsets.is_wide}, {});
    const auto [in_block, first_chunk] = arguments.threads_per_token.divide(ptx::thread_index());
    if (in_block >= arguments.tokens_per_block) return;
#pragma unroll 1
    for (i64 token = i64{ptx::block_index()} * arguments.tokens_per_block + in_block;
         token < arguments.tokens; token += arguments.tokens_per_sweep) {
      append_token(arguments, source_of(arguments, used, token), first_chunk);
    }
  }

 private:
  static constexpr int kChunkElements = chunk_elements(kElement);

  struct Source {
    AppendPlace place;
    i64 left;  ///< its request's new tokens from this one on; not positive if it has no request
  };

  static __forceinline__ i64 read_index(const AppendTable& table, i64 row, i64 column = 0) {
    return load_index(table.at(row, column), table.is_wide);
  }

  static __forceinline__ Source source_of(const Arguments& arguments, int used, i64 token) {
    const AppendTable& offsets = arguments.cu_seqlens;
    if (offsets.data == nullptr) {
      const i64 request = token / arguments.new_tokens;
      const i64 row = token - request * arguments.new_tokens;
      return {{request, row}, arguments.new_tokens - row};
    }
    // The last request that starts at the token or before it.
    i64 request = 0;
    for (i64 beyond = used; beyond - request > 1;) {
      const i64 middle = (request + beyond) / 2;
      if (read_index(offsets, middle) <= token) {
        request = middle;
      } else {
        beyond = middle;
      }
    }
    const i64 end =
        clamp<i64>(read_index(offsets, min_of<i64>(request + 1, used)), 0, arguments.tokens);
    return {{request, token}, read_index(offsets, request) <= token ? end - token : 0};
  }

  static __forceinline__ void append_token(const Arguments& arguments, Source source,
                                           int first_chunk) {
    const auto [from, left] = source;
    const i64 length = read_index(arguments.lengths, from.outer);
    if (left <= 0 || length < left || length - left >= arguments.capacity) return;
    const auto position = static_cast<int>(length - left);

    AppendPlace to{from.outer, position};
    if (arguments.page_table.data != nullptr) {
      const auto [column, row] = arguments.page_size.divide(position);
      to = {read_index(arguments.page_table, from.outer, column), row};
      if (to.outer < 0 || to.outer >= arguments.pages) return;
    }

    // NaN in all its new keys reaches all the request's queries, and leaves no stale row to read.
    const bool lacks_angles = length > arguments.rotary_positions;
#pragma unroll 1
    for (int index = first_chunk; index < arguments.chunks_per_token; index += kThreads) {
      const auto [head, chunk] = arguments.chunks_per_head.divide(index);
      if (chunk < arguments.chunks_per_key) {
        ptx::store_global(to.in(arguments.k_cache, head) + i64{chunk} * kChunkBytes,
                          lacks_angles
                              ? Chunk{kNanBits, kNanBits, kNanBits, kNanBits}
                              : key_chunk(arguments, from.in(arguments.k, head), chunk, position));
      } else {
        const i64 offset = i64{chunk - arguments.chunks_per_key} * kChunkBytes;
        ptx::store_global(to.in(arguments.v_cache, head) + offset,
                          ptx::load_global(from.in(arguments.v, head) + offset));
      }
    }
  }

  static __forceinline__ Chunk key_chunk(const Arguments& arguments, const char* key, int index,
                                         int position) {
    Chunk chunk = ptx::load_global(key + i64{index} * kChunkBytes);
#pragma unroll
    for (int i = 0; i < kChunkElements / 2; ++i) {
      // RoPE rotates an even number of elements, so it takes both of a register or neither.
      const int column = index * kChunkElements + 2 * i;
      if (column >= 2 * arguments.rotary_pairs) continue;
      const auto rotated_half = [&](int half) {
        const float own = ptx::unpack<kElement>(chunk.pairs[i], half);
        return rotated(arguments, key, column + half, position, own);
      };
      chunk.pairs[i] = ptx::pack<kElement>(rotated_half(0), rotated_half(1));
    }
    return chunk;
  }

  /// The partner is read alone, as it may lie anywhere in another chunk.
  static __forceinline__ float rotated(const Arguments& arguments, const char* key, int column,
                                       int position, float own) {
    const bool interleaved = arguments.interleaved;
    const int distance = interleaved ? 1 : arguments.rotary_pairs;
    const bool is_first = interleaved ? column % 2 == 0 : column < distance;
    const int partner_column = is_first ? column + distance : column - distance;
    const int pair = interleaved ? column / 2 : min_of(column, partner_column);

    const float partner =
        load_number<kElement>(key + i64{partner_column} * bytes_of(kElement), false);
    const float cos =
        load_number<kElement>(arguments.cos.at(position, pair), arguments.cos.is_wide);
    const float sin =
        load_number<kElement>(arguments.sin.at(position, pair), arguments.sin.is_wide);
    return ptx::fma(own, cos, ptx::multiply(is_first ? -partner : partner, sin));
  }
};

}  // namespace tileattn::device
