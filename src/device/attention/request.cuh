// The requests of a call on a cache.
//
// A request is bad if its length is beyond the cache, or if it needs a page that does not exist. A
// GPU cannot raise an error, so the request's rows become NaN.
#pragma once

#include "device/attention/paged_keys.cuh"

namespace tileattn::device {

/// A sequence, as the kernels that decode see it.
template <Element kElement, Variant kVariant>
struct Request : SequenceHead<kElement, kVariant> {
  __forceinline__ Request(const ForwardProblem& problem, int index, int used) {
    this->batch = index;
    this->place(problem, this->read_query_rows(problem, used), this->read_key_rows(problem, used));
  }

  __forceinline__ Request(int index, const Sequence& sequence) : Request(index) {
    this->own_sequence = sequence;
  }

  /// 0 if it has so many that a forward kernel takes them.
  [[nodiscard]] __forceinline__ int tokens(const ForwardProblem& problem) const {
    const int queries = this->own_sequence.queries;
    return queries <= problem.pages.most_decoded ? queries : 0;
  }

  /// Its rows of q, without a look at its length. Empty if a forward kernel takes them.
  static __forceinline__ Range decoded_rows(const ForwardProblem& problem, int index, int used) {
    const Range rows = Request(index).read_query_rows(problem, used);
    return rows.end - rows.begin <= problem.pages.most_decoded ? rows : Range{};
  }

  /// At least one, so that a request that sees nothing gets its zeros too.
  template <int kKeys>
  [[nodiscard]] __forceinline__ Range blocks() const {
    const Sequence& sequence = this->own_sequence;
    const Range seen = blocks_meeting<kKeys>(sequence.seen_by_any<kVariant>({0, sequence.queries}));
    return seen.begin < seen.end ? seen : Range{0, 1};
  }

  /// The rows of a packed batch from the first request's to the last one's.
  static __forceinline__ Range rows_of_all(const ForwardProblem& problem, int used) {
    const Range all{0, problem.whole.queries};
    return {Request::read_start(problem.ragged.query_starts, 0, used, all),
            Request::read_start(problem.ragged.query_starts, used, used, all)};
  }

 private:
  explicit __forceinline__ Request(int index) { this->batch = index; }
};

__forceinline__ bool exceeds_cache(const ForwardProblem& problem, int request) {
  const PerSequence& lengths = problem.ragged.key_ends;
  return load_index(lengths.data + request * lengths.stride, lengths.is_64_bit) >
         problem.whole.keys;
}

/// Sets every element of the output's `rows` to one pair of `bits`, their largest score to
/// `max_score`, and their LSE to lse_of(head). For a whole warp.
template <Element kElement, Variant kVariant, class LseOf>
__forceinline__ void fill_rows(const ForwardProblem& problem, int batch, Range rows, int heads,
                               u32 bits, float max_score, LseOf lse_of) {
  for (int row = rows.begin; row < rows.end; ++row) {
    for (int head = static_cast<int>(lane()); head < heads; head += 32) {
      for (int column = 0; column < problem.dim_v; column += chunk_elements(kElement)) {
        ptx::store_global(problem.out.at(batch, head, row) + bytes_of(kElement, column),
                          Chunk{bits, bits, bits, bits});
      }
      if (problem.lse.data != nullptr)
        ptx::store_global(problem.lse.at(batch, head, row), lse_of(head));
      if constexpr (kVariant.max_scores)
        ptx::store_global(problem.max_scores.at(batch, head, row), max_score);
    }
  }
}

/// For the requests that a forward kernel takes, which may still run. Several warps share a
/// request's table, and any that finds a fault waits for that kernel and then writes all its rows.
template <Element kElement, Variant kVariant>
__forceinline__ void spoil_if_bad(const ForwardProblem& problem, const PageCheck& check) {
  constexpr Variant kAnyWindow = with_any_window(kVariant);
  constexpr int kWarps = PageCheck::kThreads / 32;
  ptx::let_later_kernels_start();
  ptx::fence_between_kernels();
  const auto [index, part] = check.request_blocks.divide(ptx::block_index());
  const int own_warp = part * kWarps + static_cast<int>(warp());
  const int warps = check.request_blocks.value() * kWarps;
  const Request<kElement, kAnyWindow> request(problem, index, used_sequences<kVariant>(problem));
  const int queries = request.own_sequence.queries;
  if (queries <= problem.pages.most_decoded) return;

  bool is_bad = own_warp == 0 && exceeds_cache(problem, index);
  const PageTable& table = problem.pages;
  const Range visible =
      request.own_sequence.template visible<kAnyWindow>().from(-request.first_key_row());
  if (table.data != nullptr && visible.begin < visible.end) {
    const i64 first = table.page_size.divide(visible.begin).quotient + i64{32} * own_warp + lane();
    const int last = table.page_size.divide(visible.end - 1).quotient;
#pragma unroll PageCheck::kLoadsAtOnce
    for (i64 column = first; column <= last; column += i64{32} * warps) {
      const auto entry = PageEntry::read(table, index, static_cast<int>(column));
      is_bad |= entry.page(table) == PlaceInCache::kMissing;
    }
  }
  if (!ptx::any_lane(is_bad)) return;
  ptx::wait_for_earlier_kernels();
  const int first_row = request.first_query_row();
  fill_rows<kElement, kVariant>(problem, index, {first_row, first_row + queries}, check.heads,
                                kNanBits, as_float(kNanBits),
                                [](int) { return as_float(kNanBits); });
}

}  // namespace tileattn::device
