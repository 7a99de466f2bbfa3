// Merges the KV splits that the decode kernel left, and spoils a forward kernel's bad requests.
//
// Roles     Each warp works alone, on a slice of the columns of one head. Its time is that of its
//           loads, so it starts as many at once as it can. In a mixed batch the first blocks check
//           the page table instead. There is no shared memory or barrier.
#pragma once

#include "device/attention/merge_splits.cuh"
#include "device/attention/request.cuh"
#include "device/shared/decode_arguments.hpp"

namespace tileattn::device {

template <Element kElement, Variant kVariant>
class Combine {
 public:
  using Arguments = DecodeArguments;
  static constexpr int kThreads = Arguments::kCombiningThreads;
  static_assert(kThreads == PageCheck::kThreads);
  static constexpr int kCtasPerSm = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    const ForwardProblem& problem = arguments.problem;
    const int block = ptx::block_index() - (kVariant.paged ? arguments.check.blocks : 0);
    if (kVariant.paged && block < 0)
      return spoil_if_bad<kElement, kVariant>(problem, arguments.check);
    const auto [row, slice] = arguments.slices.divide(block * (kThreads / 32) + warp());
    const auto [tokens, head] = arguments.heads.divide(row);
    const auto [index, first_token] = arguments.combined_tokens.divide(tokens);
    // The wait comes after those lines, whose first reads of the arguments are slow.
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    if (index >= problem.ragged.batch_size) return;

    const float sink = read_sink<kElement>(problem, index, head);
    const HeadScalars<kVariant> scalars(problem, index, head);
    const int used = used_sequences<kVariant>(problem);
    const Range rows = Request<kElement, kVariant>::decoded_rows(problem, index, used);
    if (kVariant.paged && arguments.takes_any_length && slice == 0)
      clear_other_rows(arguments, used, row, problem.ragged.batch_size * arguments.heads.value());
#pragma unroll 1
    for (int token = first_token; token < rows.end - rows.begin;
         token += arguments.combined_tokens.value()) {
      const auto [tile, in_unit] = arguments.unit_tokens.divide(token);
      const int ordinal = arguments.first_unit(index, rows.begin) + tile;
      const u64 noted = ptx::load_bits<8>(arguments.splits + ordinal * sizeof(KvSplits));
      const KvSplits splits{static_cast<int>(noted), static_cast<int>(noted >> 32)};
      if (splits.count == 1) continue;

      const SplitRows parts{arguments.row_in(splits.first_slot, in_unit, head),
                            arguments.slot_bytes, splits.count, problem.dim_v};
      auto merged = MergedSlice<1, kVariant.invariant>::template of<Arguments::kSplitsAtOnce>(
          parts, {arguments.slice_lanes_log2}, slice, scalars->unit_log2);
      const RowResult result = merged.finish(scalars->unit, sink, scalars.gain());
      merged.template store<kElement>(problem.out.at(index, head, rows.begin + token),
                                      problem.dim_v);
      if (slice == 0 && lane() == 0 && problem.lse.data != nullptr)
        ptx::store_global(problem.lse.at(index, head, rows.begin + token), result.lse);
      if (kVariant.max_scores && slice == 0 && lane() == 0)
        ptx::store_global(problem.max_scores.at(index, head, rows.begin + token),
                          result.max_score(scalars->unit));
    }
  }

 private:
  /// Without a forward kernel, the rows outside all requests are left to this one.
  static __forceinline__ void clear_other_rows(const Arguments& arguments, int used, int rank,
                                               int warps) {
    const ForwardProblem& problem = arguments.problem;
    const Range inside = Request<kElement, kVariant>::rows_of_all(problem, used);
    const int count = inside.end - inside.begin;
    for (i64 other = rank; other < problem.whole.queries - count; other += warps) {
      const int row = static_cast<int>(other) + (other < inside.begin ? 0 : count);
      fill_rows<kElement, kVariant>(
          problem, 0, {row, row + 1}, arguments.heads.value(), 0, -ptx::infinity(),
          [&](int head) { return read_sink<kElement>(problem, 0, head); });
    }
  }
};

}  // namespace tileattn::device
