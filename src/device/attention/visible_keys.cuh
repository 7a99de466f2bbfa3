// Keys that no query of their sequence sees may hold anything, and a probability of 0 would not
// cancel a NaN. So zeros stand in for them wherever they would enter a GEMM's sum.
#pragma once

#include "device/attention/functions.cuh"
#include "device/tile/shared_tile.cuh"

namespace tileattn::device {

/// The rows of a tile of K or V that their position lets some query see. It serves as a TileCopy's
/// extent.
template <Variant kVariant>
class VisibleKeys {
 public:
  template <Element kElement>
  __forceinline__ VisibleKeys(const ForwardProblem& problem,
                              const SequenceHead<kElement, kVariant>& head, int first_key)
      : rows_(head.sequence(problem).template visible<kVariant>().from(first_key)) {}

  [[nodiscard]] __forceinline__ bool holds(int row) const {
    return row < rows_.end && (!kVariant.windowed || row >= rows_.begin);
  }
  [[nodiscard]] __forceinline__ bool covers(int rows) const { return holds(0) && holds(rows - 1); }

 private:
  Range rows_;
};

/// Where TMA finds the keys from `first_key` on. Those before the visible ones have negative rows,
/// and so arrive as zeros. But in a ragged batch, a batch-invariant block may end past its
/// sequence. Its rows are the tensor's own, so that TMA stops at the tensor's end.
template <Element kElement, Variant kVariant>
__forceinline__ Corner corner_of_keys(const ForwardProblem& problem,
                                      const SequenceHead<kElement, kVariant>& head, int first_key) {
  if constexpr (kVariant.has_uncut_blocks())
    return {0, head.first_key_row() + first_key, 0, head.kv_head(problem), head.batch_entry()};
  const int hidden = head.sequence(problem).template visible<kVariant>().begin;
  return {0, first_key - hidden, head.first_key_row() + hidden, head.kv_head(problem),
          head.batch_entry()};
}

/// Whether the lane's part of a result may have met a hidden key that was not cleared.
template <class Result>
__forceinline__ bool has_nan(const Result& result) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Result::kLaneRows; ++i) {
    sum += result.fold_row(i, 0.0F, [](float a, float b) { return a + b; });
  }
  return !(sum <= ptx::infinity());
}

/// Of a bias or a mask, in any `head` of the sequence.
template <class Head>
__forceinline__ const char* entry_of(const PerScore& operand, const Head& sequence, int head,
                                     int query, int key) {
  return operand.rows.at(sequence.batch, head, query) +
         (sequence.first_key_row() + key) * operand.key_stride;
}

/// Whether neither a mask nor a bias of -inf hides the key from that query.
template <Element kElement, Variant kVariant>
__forceinline__ bool keeps_key(const ForwardProblem& problem,
                               const SequenceHead<kElement, kVariant>& sequence, int head,
                               int query, int key) {
  bool is_kept = true;
  if constexpr (kVariant.mask != Mask::none)
    is_kept = ptx::load_bits<1>(entry_of(problem.mask, sequence, head, query, key)) != 0;
  if constexpr (kVariant.bias != Bias::none) {
    is_kept &= load_number<kElement>(entry_of(problem.bias, sequence, head, query, key),
                                     kVariant.bias == Bias::fp32) != -ptx::infinity();
  }
  if constexpr (kVariant.mask_mod) {
    Indices at = Indices::of(problem, sequence, query, key);
    at.head = head;
    is_kept &= MaskModOf<kVariant>::keeps(functions_of(problem).words, at);
  }
  return is_kept;
}

/// The rows of a tile of K or V that a mask, or a bias of -inf, hides from the tile's readers.
/// kThreads threads divide them. It starts its loads when it is made, so make it early.
///
/// Proving a key hidden takes a whole column of the mask. So that is done only if the last query
/// does not see the key, and its row holds a number that could do harm.
template <Element kElement, Variant kVariant, int kRows, int kThreads>
class MaskedKeys {
 public:
  /// The readers are those `queries` of that many `heads`, from `head` on.
  __forceinline__ MaskedKeys(const ForwardProblem& problem,
                             const SequenceHead<kElement, kVariant>& head, int first_key,
                             Range queries, int heads = 1)
      : problem_(problem), first_(head), first_key_(first_key), queries_(queries), heads_(heads) {
    if constexpr (!kVariant.hides_keys()) return;
    const Range visible = sequence().template visible<kVariant>();
#pragma unroll
    for (int n = 0; n < ceil_div(kRows, kThreads); ++n) {
      const int key = first_key + own_row(n);
      const int last =
          min_of(sequence().template seeing<kVariant>(key).end, sequence().queries) - 1;
      if (own_row(n) < kRows && visible.holds(key)) {
        suspects_ |= u32{!keeps(head.head, last, key)} << n;
      }
    }
  }

  /// Once the tile has arrived.
  template <class Layout>
  __forceinline__ void clear(SharedTile<Layout> tile) const {
#pragma unroll 1
    for (int n = 0; suspects_ >> n != 0; ++n) {
      if ((suspects_ >> n & 1) == 0 || is_harmless(tile, own_row(n))) continue;
      if (!is_seen(first_key_ + own_row(n))) clear_row(tile, own_row(n));
    }
  }

 private:
  static __forceinline__ int own_row(int n) {
    return n * kThreads + static_cast<int>(static_cast<u32>(ptx::thread_index_afresh()) % kThreads);
  }

  /// Whether the row is finite, and in bf16 below 2^64, so that its products are finite too.
  template <class Layout>
  static __forceinline__ bool is_harmless(SharedTile<Layout> tile, int row) {
    u32 sums = 0;  // of x · x, or in fp16 of x · 0
    for_each_chunk(tile, row, [&](u32 address) {
      for (const u32 pair : ptx::load_shared(address).pairs) {
        sums = ptx::fma_pairs<kElement>(pair, kElement == Element::bf16 ? pair : 0, sums);
      }
    });
    return ptx::unpack<kElement>(sums, 0) + ptx::unpack<kElement>(sums, 1) < ptx::infinity();
  }

  [[nodiscard]] __forceinline__ bool is_by_key() const {
    return !kVariant.mask_mod &&
           (kVariant.mask != Mask::per_score || problem_.mask.rows.row_stride == 0) &&
           (kVariant.bias == Bias::none || problem_.bias.rows.row_stride == 0);
  }

  [[nodiscard]] __forceinline__ bool is_seen(int key) const {
    const Range seeing = sequence().template seeing_any<kVariant>({key, key + 1});
    const int end = min_of(seeing.end, queries_.end);
    const int begin = max_of(max_of(seeing.begin, queries_.begin), is_by_key() ? end - 1 : 0);
    bool is_kept = false;
#pragma unroll 1
    for (int head = first_.head; !is_kept && head < first_.head + heads_; ++head) {
#pragma unroll 1
      for (int query = begin; query < end; ++query) is_kept |= keeps(head, query, key);
    }
    return is_kept;
  }

  [[nodiscard]] __forceinline__ bool keeps(int head, int query, int key) const {
    return keeps_key<kElement>(problem_, first_, head, query, key);
  }

  [[nodiscard]] __forceinline__ const Sequence& sequence() const {
    return first_.sequence(problem_);
  }

  const ForwardProblem& problem_;
  const SequenceHead<kElement, kVariant>& first_;
  int first_key_;
  Range queries_;
  int heads_;
  u32 suspects_ = 0;  // a bit for each of the thread's rows
};

}  // namespace tileattn::device
