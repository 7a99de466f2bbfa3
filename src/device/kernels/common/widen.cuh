// Copies e4m3 keys and values to the workspace as 16-bit elements, for a forward kernel whose tiles
// would each widen them again.
//
// Roles     A thread block takes a few keys of one sequence, in all heads, and each thread some of
//           their chunks. Of a cache it takes only the keys that the forward kernel's requests see.
//           There is no shared memory or barrier.
#pragma once

#include "device/attention/request.cuh"

namespace tileattn::device {

template <Element kElement, Variant kVariant>
struct Widen {
  using Arguments = WidenArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& problem = arguments.problem;
    const auto [batch, block] = arguments.sequence_blocks.divide(ptx::block_index());
    const int first_key = block * Arguments::kKeys;
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    if constexpr (kVariant.paged) {
      const Request<kElement, kVariant> request(problem, batch, used_sequences<kVariant>(problem));
      const Range visible = request.own_sequence.template visible<kVariant>();
      if (request.own_sequence.queries <= problem.pages.most_decoded ||
          !visible.meets({first_key, first_key + Arguments::kKeys}))
        return;
      copy(arguments, batch, first_key,
           [&](int key) { return find_keys(problem.pages, request, key); });
    } else {
      copy(arguments, batch, first_key, [batch](int key) { return PlaceInCache{batch, key}; });
    }
  }

 private:
  static constexpr int kAtOnce = 4;

  template <class Find>
  static __forceinline__ void copy(const Arguments& arguments, int batch, int first_key,
                                   Find find) {
    const int keys = min_of(arguments.problem.whole.keys - first_key, Arguments::kKeys);
    const int chunks = keys * arguments.key_chunks.value();
#pragma unroll 1
    for (int first = ptx::thread_index(); first < chunks; first += kAtOnce * kThreads) {
      Chunk bytes[kAtOnce];
      char* targets[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const auto [row, of_key] =
            arguments.key_chunks.divide(min_of(first + n * kThreads, chunks - 1));
        const auto [head, chunk] = arguments.head_chunks.divide(of_key);
        const int column = chunk * chunk_elements(Element::e4m3);
        const bool is_key = column < arguments.problem.dim;
        const int own = is_key ? column : column - arguments.problem.dim;
        const PlaceInCache place = find(first_key + row);
        const auto& from = is_key ? arguments.k : arguments.v;
        const auto& to = is_key ? arguments.wide_k : arguments.wide_v;
        bytes[n] =
            place.page < 0 ? Chunk{} : ptx::load_global(from.at(place.page, head, place.row) + own);
        targets[n] = to.at(batch, head, first_key + row) + bytes_of(kElement, own);
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
#pragma unroll
        for (int half = 0; half < 2 && first + n * kThreads < chunks; ++half)
          ptx::store_global(targets[n] + half * kChunkBytes, widen_half<kElement>(bytes[n], half));
      }
    }
  }
};

}  // namespace tileattn::device
