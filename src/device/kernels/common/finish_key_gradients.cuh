// Adds up the dK/dV splits, and zeroes the rows that belong to no sequence: those outside a range
// of keys, or before and after all packed sequences.
//
// Roles     A block has kRows keys of one KV head. Eight lanes share a row. There is no shared
//           memory or barrier.
#pragma once

#include "device/attention/sequence_head.cuh"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class FinishKeyGradients : SequenceHead<kConfig.element, kVariant> {
 public:
  using Arguments = FinishKeyGradientsArguments;
  static constexpr int kRowLanes = 8;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 4;
  static_assert(kThreads == kRowLanes * Arguments::kRows);

  static __forceinline__ void run(const Arguments& arguments) {
    const BackwardProblem& problem = arguments.problem;
    const TileIndex index = arguments.order[ptx::block_index()];
    const int row = index.block * Arguments::kRows + ptx::thread_index() / kRowLanes;
    const bool is_used = FinishKeyGradients(index.batch).used_rows(problem.forward).holds(row);
    const int splits = is_used ? arguments.splits : 0;
    if (row >= problem.forward.whole.keys || splits == 1) return;

    const auto finish = [&](const Tensor<char>& sum, const Tensor<char>& parts, int dim) {
      char* const to = sum.at(index.batch, index.head, row);
      const char* const first = parts.at(index.batch, index.head * splits, row);
      if (problem.splits.are_fp32) return add_up<true>(to, first, parts.head_stride, splits, dim);
      add_up<false>(to, first, parts.head_stride, splits, dim);
    };
    finish(arguments.d_k, problem.d_k, problem.forward.dim);
    finish(arguments.d_v, problem.d_v, problem.forward.dim_v);
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kChunkElements = chunk_elements(kElement);

  explicit __forceinline__ FinishKeyGradients(int index) { this->batch = index; }

  [[nodiscard]] __forceinline__ Range used_rows(const ForwardProblem& problem) const {
    const int used = used_sequences<kVariant>(problem);
    if constexpr (kVariant.batching == Batching::packed) {
      const PerSequence& starts = problem.ragged.key_starts;
      return {this->read(starts, 0, 0, problem.whole.keys),
              this->read(starts, used, 0, problem.whole.keys)};
    }
    return this->read_key_rows(problem, used);
  }

  template <bool kAreFp32>
  static __forceinline__ void add_up(char* to, const char* first, i64 stride, int splits, int dim) {
    for (int column = ptx::thread_index() % kRowLanes * kChunkElements; column < dim;
         column += kRowLanes * kChunkElements) {
      float sums[kChunkElements] = {};
#pragma unroll 4
      for (int split = 0; split < splits; ++split) {
        constexpr int kBytes = kAreFp32 ? kFloatBytes : bytes_of(kElement);
        constexpr int kAtOnce = kChunkBytes / kBytes;
#pragma unroll
        for (int n = 0; n < kChunkElements; n += kAtOnce) {
          const Chunk part = ptx::load_global(first + split * stride + kBytes * (column + n));
#pragma unroll
          for (int m = 0; m < kAtOnce; ++m) {
            sums[n + m] += kAreFp32 ? as_float(part.pairs[m % 4])
                                    : ptx::unpack<kElement>(part.pairs[m / 2], m % 2);
          }
        }
      }
      Chunk rounded;
#pragma unroll
      for (int n = 0; n < kChunkElements; n += 2) {
        rounded.pairs[n / 2] = ptx::pack<kElement>(sums[n], sums[n + 1]);
      }
      ptx::store_global(to + bytes_of(kElement, column), rounded);
    }
  }
};

}  // namespace tileattn::device
