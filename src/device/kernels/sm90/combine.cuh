// Merges the KV splits that a folded forward kernel left, and ends their rows as that kernel ends
// the others: with the sink, the LSE and what the backward pass needs.
//
// Roles     Each slot in use gets some warps. Those of all slots of a tile share its rows, so each
//           warp loads about as much, however many splits there are. Issuing instructions takes as
//           long as the loads, so a warp takes several rows at once. There is no shared memory or
//           barrier.
#pragma once

#include "device/attention/merge_splits.cuh"
#include "device/attention/residual.cuh"
#include "device/attention/sequence_head.cuh"
#include "device/shared/forward_arguments.hpp"
#include "device/tile/ring.cuh"

namespace tileattn::device {

template <Element kElement, Variant kVariant>
struct CombineTiles {
  using Arguments = CombineTilesArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = Arguments::kBlocksPerSm;

  static __forceinline__ void run(const Arguments& arguments) {
    const SplitSlots& slots = arguments.folding.slots;
    const u32 own = ptx::block_index() * (kThreads / 32) + warp();
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    const int used = static_cast<int>(ptx::load_bits<4>(slots.used()));
    int slot = static_cast<int>(own / Arguments::kSlotWarps);
#pragma unroll 1
    do {  // The first slots all have a record, which is loaded beside their number.
      const MessageChunks<SplitRecord> record{
          .chunks = {ptx::load_global(slots.record(slot)),
                     ptx::load_global(slots.record(slot) + kChunkBytes)}};
      // Few warps may have work, and then both blocks of the slot get some.
      const int rank = static_cast<int>(warp() * 2 + own / (kThreads / 32) % 2);
      if constexpr (kVariant.invariant) {
        merge<16>(arguments, slot, rank, record.message);
      } else if (record.message.splits > kManySplits) {
        merge<8>(arguments, slot, rank, record.message);
      } else {
        merge<4>(arguments, slot, rank, record.message);
      }
      slot += arguments.slots_at_once;
    } while (slot < used);
  }

 private:
  static constexpr int kLoads = 16;  // that a lane starts at once
  static constexpr int kManySplits = 16;
  static constexpr int kWidestKept = 256;  // of the splits that are not worth discarding

  /// Enough to load all splits at once, and then enough for all columns.
  template <int kAtOnce, int kLaneColumns>
  static __forceinline__ SliceLanes lanes_for(int splits, int columns) {
    int splits_log2 = 0;
    while (!kVariant.invariant && splits_log2 < 4 && kAtOnce << splits_log2 < splits) ++splits_log2;
    int columns_log2 = 1;
    while (splits_log2 + columns_log2 < 5 && kLaneColumns << columns_log2 < columns) ++columns_log2;
    return {columns_log2, columns_log2 + splits_log2};
  }

  /// A lane takes kAtOnce splits at a time.
  template <int kAtOnce>
  static __forceinline__ void merge(const Arguments& arguments, int slot, int rank,
                                    const SplitRecord& record) {
    using Slice = MergedSlice<kLoads / kAtOnce, kVariant.invariant>;
    constexpr int kLaneColumns = Slice::kColumns;
    if (record.splits == 0) return;
    const ForwardProblem& problem = arguments.problem;
    const Folding& folding = arguments.folding;
    const SliceLanes lanes = lanes_for<kAtOnce, kLaneColumns>(record.splits, columns(problem));
    const u32 slices = ((columns(problem) - 1) / kLaneColumns >> lanes.columns_log2) + 1;
    const u32 warp_rows = 32 >> lanes.all_log2;
    // If there are more warps than slices, those that work are spread over all SMs.
#pragma unroll 1
    for (u32 first = (rank * record.splits + record.split) * warp_rows;
         first < folding.slots.rows.value() * slices;
         first += record.splits * Arguments::kSlotWarps * warp_rows) {
      const auto [slice_index, first_row] = folding.slots.rows.divide(static_cast<int>(first));
      const auto own = folding.place_of(first_row + static_cast<int>(lane() >> lanes.all_log2));
      // The lanes of a row that does not exist repeat the nearest that does.
      const int member = min_of(own.head, record.heads - 1);
      const int query = max_of(own.query, record.queries.begin);
      const bool exists = member == own.head && query == own.query;
      if (!ptx::any_lane(exists)) continue;
      const int source = member * folding.queries.value() + query;
      const SplitRows rows{folding.slots.row(slot - record.split, source, problem.dim_v),
                           folding.slots.slot_bytes(problem.dim_v), record.splits, problem.dim_v};
      const int head = record.head + member;
      const float sink = read_sink<kElement>(problem, record.batch, head);
      const HeadScalars<kVariant> scalars(problem, record.batch, head);
      const auto slice = Slice::template of<kAtOnce>(rows, lanes, slice_index, scalars->unit_log2);
      if (problem.dim_v > kWidestKept && slices == 1) discard(rows, lanes, exists);
      if (!exists || !slice.writes) continue;
      write(problem, scalars, slice, sink, [&](const Tensor<char>& tensor) {
        return tensor.at(record.batch, head, record.first_row + query);
      });
    }
  }

  /// Spares memory the whole lines of a row's splits, which only these lanes have read.
  static __forceinline__ void discard(const SplitRows& rows, SliceLanes lanes, bool exists) {
    constexpr u32 kLineBytes = 128;
    const u32 lines = kFloatBytes * rows.dim / kLineBytes - 1;
    ptx::sync_warp();
#pragma unroll 1
    for (int split = 0; exists && split < rows.count; ++split) {
      char* const row = const_cast<char*>(rows.row_of(split));
      char* const first = row + (-reinterpret_cast<u64>(row) & (kLineBytes - 1));
      for (u32 line = lane() % (1U << lanes.all_log2); line < lines; line += 1U << lanes.all_log2)
        ptx::discard_global(first + line * kLineBytes);
    }
  }

  /// The backward pass reads the residuals in whole runs, which must end in zeros.
  static __forceinline__ int columns(const ForwardProblem& problem) {
    return kVariant.saves ? round_up(problem.dim_v, kResidualColumns) : problem.dim_v;
  }

  template <class Slice, class RowIn>
  static __forceinline__ void write(const ForwardProblem& problem,
                                    const HeadScalars<kVariant>& scalars, Slice slice, float sink,
                                    RowIn row_in) {
    const RowResult row =
        slice.finish(scalars->unit, sink, scalars.gain() / largest_p(kVariant.q_element(kElement)));
    slice.template store<kElement>(row_in(problem.out), problem.dim_v);
#pragma unroll
    for (int j = 0; kVariant.saves && j < Slice::kColumns; j += 2) {
      const int column = slice.column(j / 4) + j % 4;
      if (column >= columns(problem)) break;
      const u32 pair = spaced_residuals<kElement>(slice.values[j], slice.values[j + 1]);
      ptx::store_global(
          row_in(problem.saved.residuals) + place_of_residual(column),
          static_cast<u16>(column < problem.dim_v ? ptx::select_bytes(pair, 0U, 0x31) : 0));
    }
    if (slice.first_column != 0) return;
    if constexpr (kVariant.saves) store_row_sum(row_in(problem.saved.row_sums), row.keys);
    if (problem.lse.data != nullptr) ptx::store_global(row_in(problem.lse), row.lse);
    if constexpr (kVariant.max_scores)
      ptx::store_global(row_in(problem.max_scores), row.max_score(scalars->unit));
  }
};

}  // namespace tileattn::device
