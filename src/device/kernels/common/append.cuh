// Copies new keys and values into a cache. On the way it applies RoPE to the keys and, if
// kQuantises, divides by the scales and rounds to e4m3. For RoPE alone, the output stands in for
// the cache.
//
// Roles     Each thread finds the place of its token, and writes some of that token's 16-byte
//           chunks. There is no shared memory or barrier.
#pragma once

#include "device/attention/packing.cuh"
#include "device/shared/append_arguments.hpp"
#include "device/tile/fp8.cuh"

namespace tileattn::device {

template <Element kElement, bool kQuantises = false>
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
      Move move;
      if (arguments.slots.data != nullptr) {
        if (!find_by_slot(arguments, token, move)) continue;
      } else if (const Source source = source_of(arguments, used, token);
                 arguments.positions.data != nullptr) {
        move = at_own_place(arguments, source.place);
      } else if (!find_by_length(arguments, source, move)) {
        continue;
      }
      append_token(arguments, move, first_chunk);
    }
  }

 private:
  static constexpr int kChunkElements = chunk_elements(kElement);

  struct Source {
    AppendPlace place;
    i64 left;  ///< its request's new tokens from this one on; not positive if it has no request
  };

  struct Move {
    AppendPlace from;
    AppendPlace to;
    int position;
    bool lacks_angles;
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

  static __forceinline__ Move at_own_place(const Arguments& arguments, AppendPlace place) {
    const i64 position = read_index(arguments.positions, place.outer, place.row);
    const i64 end = min_of(arguments.rotary_positions, i64{1} << 31);
    return {place, place, static_cast<int>(position), position < 0 || position >= end};
  }

  static __forceinline__ bool find_by_slot(const Arguments& arguments, i64 token, Move& move) {
    const i64 slot = read_index(arguments.slots, token);
    if (slot < 0 || slot >= arguments.capacity) return false;
    const i64 page = slot / arguments.slots_per_page;
    move = {{0, token}, {page, slot - page * arguments.slots_per_page}, 0, false};
    return true;
  }

  static __forceinline__ bool find_by_length(const Arguments& arguments, Source source,
                                             Move& move) {
    const auto [from, left] = source;
    const i64 length = read_index(arguments.lengths, from.outer);
    if (left <= 0 || length < left || length - left >= arguments.capacity) return false;
    const auto position = static_cast<int>(length - left);

    AppendPlace to{from.outer, position};
    if (arguments.page_table.data != nullptr) {
      const auto [column, row] = arguments.page_size.divide(position);
      to = {read_index(arguments.page_table, from.outer, column), row};
      if (to.outer < 0 || to.outer >= arguments.pages) return false;
    }
    move = {from, to, position, length > arguments.rotary_positions};
    return true;
  }

  static __forceinline__ void append_token(const Arguments& arguments, const Move& move,
                                           int first_chunk) {
    const auto [from, to, position, lacks_angles] = move;
#pragma unroll 1
    for (int index = first_chunk; index < arguments.chunks_per_token; index += kThreads) {
      const auto [head, chunk] = arguments.chunks_per_head.divide(index);
      if (chunk < arguments.chunks_per_key) {
        // NaN in all its new keys reaches all the request's queries, and leaves no stale row to
        // read.
        ptx::store_global(to.in(arguments.k_cache, head) + i64{chunk} * kChunkBytes,
                          lacks_angles ? Chunk{kNanBits, kNanBits, kNanBits, kNanBits}
                                       : key_chunk(arguments, from, head, chunk, position));
      } else {
        const int in_value = chunk - arguments.chunks_per_key;
        ptx::store_global(to.in(arguments.v_cache, head) + i64{in_value} * kChunkBytes,
                          value_chunk(arguments, from, head, in_value));
      }
    }
  }

  static __forceinline__ Chunk key_chunk(const Arguments& arguments, AppendPlace from, int head,
                                         int index, int position) {
    const char* const key = from.in(arguments.k, head);
    if constexpr (kQuantises) {
      const float scale = scale_of(arguments.k_scale, from.outer, head);
      return quantised_chunk(key, index, scale, [&](int column, float own) {
        if (column >= 2 * arguments.rotary_pairs) return own;
        return rotated(arguments, key, column, position, own);
      });
    } else {
      return rotated_chunk(arguments, key, index, position);
    }
  }

  static __forceinline__ Chunk value_chunk(const Arguments& arguments, AppendPlace from, int head,
                                           int index) {
    const char* const value = from.in(arguments.v, head);
    if constexpr (kQuantises) {
      const float scale = scale_of(arguments.v_scale, from.outer, head);
      return quantised_chunk(value, index, scale, [](int /*column*/, float own) { return own; });
    } else {
      return ptx::load_global(value + i64{index} * kChunkBytes);
    }
  }

  static __forceinline__ float scale_of(const AppendScale& scale, i64 request, int head) {
    const float entry = scale.table.data == nullptr
                            ? scale.number
                            : load_number<kElement>(scale.table.at(request, head), true);
    // -0 would turn the signs round.
    return entry >= 0 && entry < ptx::infinity() ? ptx::abs(entry) : as_float(kNanBits);
  }

  /// A chunk of e4m3 is made of two of the row's. `change` takes a column and its element.
  template <class Change>
  static __forceinline__ Chunk quantised_chunk(const char* row, int index, float scale,
                                               Change change) {
    const char* const first = row + i64{index} * 2 * kChunkBytes;
    const Chunk given[2] = {ptx::load_global(first), ptx::load_global(first + kChunkBytes)};
    float quotients[2 * kChunkElements];
#pragma unroll
    for (int i = 0; i < 2 * kChunkElements; ++i) {
      const u32 pair = given[i / kChunkElements].pairs[i % kChunkElements / 2];
      const float number =
          change(index * 2 * kChunkElements + i, ptx::unpack<kElement>(pair, i % 2));
      // A reciprocal would round some ties the other way. Zero stays zero even if the scale is.
      quotients[i] = number == 0 ? number : number / scale;
    }
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 2 * kChunkElements; i += 4) {
      chunk.pairs[i / 4] =
          to_e4m3(quotients[i], quotients[i + 1], quotients[i + 2], quotients[i + 3]);
    }
    return chunk;
  }

  static __forceinline__ Chunk rotated_chunk(const Arguments& arguments, const char* key, int index,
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
