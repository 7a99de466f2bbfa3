// Copies the e4m3 keys and values of sequences with many queries to a pool, as 16-bit elements.
// The sequences get room there in turn, in whole blocks of the forward kernel, until it is full.
//
// Roles     Each warp works out that allocation for itself. A thread block fills kKeys rows of the
//           pool at a time, in all heads, and each thread some of their chunks. Keys that no query
//           sees become zeros. There is no shared memory or barrier.
#pragma once

#include "device/attention/request.cuh"

namespace tileattn::device {

template <Element kElement, Variant kVariant>
struct Widen {
  using Arguments = WidenArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = Arguments::kBlocksPerSm;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& problem = arguments.problem;
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    const int used = used_sequences<kVariant>(problem);
    int row = ptx::block_index() * Arguments::kKeys;
    int taken = 0;
#pragma unroll 1
    for (int first = 0; first < problem.ragged.batch_size; first += 32) {
      const int index = first + static_cast<int>(lane());
      const bool exists = index < problem.ragged.batch_size;
      const Range keys = exists ? wanted_keys(arguments, {problem, index, used}) : Range{};
      const int size = min_of(keys.end - keys.begin, arguments.rows);
      const int start = min_of(taken + sum_before_lane(size), arguments.rows);
      const WideRange own{{keys.begin, keys.begin + min_of(size, arguments.rows - start)},
                          start - keys.begin};
      if (exists && ptx::block_index() == 0 && ptx::thread_index() < 32)
        ptx::store_global(arguments.ranges + index * sizeof(own), bit_cast<Chunk>(own));

      const int end = min_of(taken + ptx::sum_of_lanes(size), arguments.rows);
#pragma unroll 1
      for (; row < end; row += arguments.blocks * Arguments::kKeys) {
        const int owner = find_lane(row - taken, size).index;
        copy(arguments, {problem, first + owner, used},
             row - static_cast<int>(ptx::broadcast(own.shift, owner)), row);
      }
      taken = end;
    }
  }

 private:
  using Owner = Request<kElement, kVariant>;
  static constexpr int kAtOnce = 4;

  static __forceinline__ Range wanted_keys(const Arguments& arguments, const Owner& request) {
    const Range visible = request.own_sequence.template visible<kVariant>();
    if (request.own_sequence.queries < arguments.fewest_queries || visible.begin >= visible.end)
      return {};
    const Divisor& block = arguments.block_keys;
    const int last = visible.end - 1;
    return {visible.begin - block.divide(visible.begin).remainder,
            last - block.divide(last).remainder + block.value()};
  }

  static __forceinline__ void copy(const Arguments& arguments, const Owner& request, int first_key,
                                   int first_row) {
    const int chunks = Arguments::kKeys * arguments.key_chunks.value();
    char* const to =
        arguments.pool + i64{first_row} * arguments.key_chunks.value() * 2 * kChunkBytes;
#pragma unroll 1
    for (int first = ptx::thread_index(); first < chunks; first += kAtOnce * kThreads) {
      Chunk bytes[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const auto [row, of_key] =
            arguments.key_chunks.divide(min_of(first + n * kThreads, chunks - 1));
        const auto [head, chunk] = arguments.head_chunks.divide(of_key);
        const int column = chunk * chunk_elements(Element::e4m3);
        const bool is_key = column < arguments.problem.dim;
        const PlaceInCache place = find_keys(arguments.problem.pages, request, first_key + row);
        const auto& from = is_key ? arguments.k : arguments.v;
        const char* const found = from.at(place.page, head, place.row);
        bytes[n] =
            place.page < 0
                ? Chunk{}
                : ptx::load_global(found + (is_key ? column : column - arguments.problem.dim));
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int chunk = first + n * kThreads;
#pragma unroll
        for (int half = 0; half < 2 && chunk < chunks; ++half) {
          ptx::store_global(to + (2 * chunk + half) * kChunkBytes,
                            widen_half<kElement>(bytes[n], half));
        }
      }
    }
  }
};

}  // namespace tileattn::device
