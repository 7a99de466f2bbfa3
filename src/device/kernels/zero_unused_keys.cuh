// Zeroes the rows of dK and dV that belong to no sequence: those outside a range of keys, or before
// and after all packed sequences. The dense variant is for calls without queries, and zeroes all.
//
// Roles     A block has kRows keys of one KV head. Eight lanes share a row.
#pragma once

#include "device/attention/sample_head.cuh"
#include "device/ptx/kernel.cuh"
#include "device/shared/side_gradient_arguments.hpp"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class ZeroUnusedKeys : SampleHead<kConfig.element, kVariant> {
 public:
  using Arguments = ZeroUnusedKeysArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    const BackwardProblem& problem = arguments.problem;
    const TileIndex index = arguments.order[ptx::block_index()];
    const int first = index.block * Arguments::kRows;
    const Range used = ZeroUnusedKeys(index.sample).used_rows(problem.forward).from(first);
    const int rows = min_of(problem.forward.whole.keys - first, Arguments::kRows);
    for (int row = ptx::thread_index() / kRowLanes; row < rows; row += kThreads / kRowLanes) {
      if (used.holds(row)) continue;
      zero(problem.d_k.at(index.sample, index.head, first + row), problem.forward.dim);
      zero(problem.d_v.at(index.sample, index.head, first + row), problem.forward.dim_v);
    }
  }

 private:
  static constexpr int kRowLanes = 8;

  explicit __forceinline__ ZeroUnusedKeys(int own_sample) { this->sample = own_sample; }

  [[nodiscard]] __forceinline__ Range used_rows(const ForwardProblem& problem) const {
    if constexpr (kVariant.batching == Batching::packed) {
      const PerSample& starts = problem.ragged.key_starts;
      return {this->read(starts, 0, 0, problem.whole.keys),
              this->read(starts, problem.ragged.samples, 0, problem.whole.keys)};
    }
    return kVariant.batching == Batching::ranged ? this->read_key_rows(problem) : Range{};
  }

  static __forceinline__ void zero(char* row, int dim) {
    for (int column = ptx::thread_index() % kRowLanes * kChunkElements; column < dim;
         column += kRowLanes * kChunkElements) {
      ptx::store_global(row + 2 * column, Chunk{});
    }
  }
};

}  // namespace tileattn::device
