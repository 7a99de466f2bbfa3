// Adds up the partial sums of a gradient in a fixed order, and rounds once.
//
// Roles     Neighbouring threads have neighbouring entries of the gradient. Where there are few
//           entries or many partial sums, several threads share an entry.
// Shared    [ the sum of each thread ]
// Barriers  One for each halving of the threads that share an entry.
#pragma once

#include "device/ptx/kernel.cuh"
#include "device/shared/backward_arguments.hpp"
#include "device/tile/number.cuh"

namespace tileattn::device {

template <Element kElement>
class SumPartials {
 public:
  using Arguments = SumPartialsArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    const int thread = ptx::thread_index();
    const int width = arguments.block_entries.value();
    const auto [first_term, place] = arguments.block_entries.divide(thread);
    const int entry = ptx::block_index() * width + place;
    const bool exists = entry < arguments.entries;
    float sum = exists ? sum_of_thread(arguments, entry, first_term) : 0;

#pragma unroll 1
    for (int half = kThreads / 2; half >= width; half /= 2) {
      if (Range{half, 2 * half}.holds(thread)) ptx::store_shared(sum_of(thread), bits_of(sum));
      ptx::sync_block();
      if (thread < half) sum += load_shared_number(sum_of(thread + half));
    }
    if (!exists || first_term != 0) return;

    const auto [rows, key] = arguments.keys.divide(entry);
    const auto [heads, query] = arguments.queries.divide(rows);
    const auto [batch, head] = arguments.heads.divide(heads);
    const BroadcastGradient& gradient = arguments.gradient;
    store_number<kElement>(gradient.at(batch, head, query, key), sum, gradient.is_fp32);
  }

 private:
  static __forceinline__ float sum_of_thread(const Arguments& arguments, int entry,
                                             int first_term) {
    const int step = arguments.block_entries.divide(kThreads).quotient;
    float sum = 0;
#pragma unroll 8
    for (i64 term = first_term; term < arguments.terms; term += step) {
      const i64 index = term * arguments.entries + entry;
      sum += as_float(ptx::load_bits<kFloatBytes>(arguments.partials + index * kFloatBytes));
    }
    return sum;
  }

  static __forceinline__ u32 sum_of(u32 thread) {
    return ptx::shared_memory() + thread * kFloatBytes;
  }
};

}  // namespace tileattn::device
