// Merges the KV splits that a folded forward kernel left.
//
// Roles     Each thread works alone, on four columns of one row. There is no shared memory or
//           barrier.
#pragma once

#include "device/attention/softmax_state.cuh"
#include "device/shared/forward_arguments.hpp"
#include "device/tile/number.cuh"

namespace tileattn::device {

template <Element kElement>
struct CombineTiles {
  using Arguments = CombineTilesArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& problem = arguments.problem;
    const int thread = ptx::block_index() * kThreads + ptx::thread_index();
    const auto [row, quad] = arguments.threads_per_row.divide(thread);
    const auto [heads, query] = arguments.queries.divide(row);
    const auto [batch, head] = arguments.heads.divide(heads);
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    if (thread >= arguments.threads) return;

    const char* const first = arguments.partials.at(0, batch, head, query);
    const int splits =
        static_cast<int>(ptx::load_bits<4>(first + kFloatBytes * (problem.dim_v + 2)));
    if (splits == 1) return;

    SoftmaxState all;
    if (const PerHead& sinks = problem.sinks; sinks.data != nullptr) {  // a key whose value is 0
      all.merge({load_number<kElement>(sinks.data + head * sinks.head_stride, sinks.is_fp32), 1});
    }
    float sums[4] = {};
#pragma unroll 1
    for (int done = 0; done < splits; done += kAtOnce) {
      u64 states[kAtOnce];
      Chunk values[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {  // past the end the last is read again, and not used
        const char* const partial =
            first + min_of(done + n, splits - 1) * arguments.partials.split_stride;
        states[n] = ptx::load_bits<8>(partial + kFloatBytes * problem.dim_v);
        values[n] = ptx::load_global(partial + kChunkBytes * quad);
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        if (done + n >= splits) break;
        const SoftmaxState state{as_float(static_cast<u32>(states[n])),
                                 as_float(static_cast<u32>(states[n] >> 32))};
        auto rescale = all.merge(state);
        rescale.of_new *= state.sum;  // the values are normalised
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] = rescale(sums[j], as_float(values[n].pairs[j]));
      }
    }

    const float factor = all.output_factor();
    ptx::store_global_if(true, problem.out.at(batch, head, query) + bytes_of(kElement, 4 * quad),
                         ptx::pack<kElement>(sums[0] * factor, sums[1] * factor),
                         ptx::pack<kElement>(sums[2] * factor, sums[3] * factor));
    if (quad == 0 && problem.lse.data != nullptr)
      ptx::store_global(problem.lse.at(batch, head, query), all.lse());
  }

 private:
  static constexpr int kAtOnce = 4;
};

}  // namespace tileattn::device
