// Top-k attention: each query names the keys that it may see.
#pragma once

#include "device/attention/request.cuh"

namespace tileattn::device {

/// An entry of key_indices on its way from memory. Nothing waits for it until key() is called.
template <class Head>
class KeyIndex {
 public:
  static constexpr int kSkipped = -1;
  static constexpr int kBad = -2;  ///< it lies past the sequence's end

  KeyIndex() = default;

  /// The entry need not exist, but the query must.
  __forceinline__ KeyIndex(const ForwardProblem& problem, const Head& head, int query, int entry) {
    const KeyIndices& indices = problem.key_indices;
    if (entry < 0 || entry >= indices.count || !head.is_in_batch(problem)) return;
    const char* address = indices.data + head.batch_entry() * indices.batch_stride +
                          (head.first_query_row() + query) * indices.row_stride +
                          entry * indices.entry_stride;
    high_ = 0;
    low_ = static_cast<int>(ptx::load_bits<4>(address));
    if (indices.is_64_bit) high_ = static_cast<int>(ptx::load_bits<4>(address + sizeof(u32)));
  }

  /// Its number in the sequence, if the query's position lets it see that key.
  [[nodiscard]] __forceinline__ int key(const ForwardProblem& problem, const Head& head,
                                        int query) const {
    const Sequence& sequence = head.own_sequence;
    const int high = ptx::afresh(high_);
    if (high < 0 || (low_ < 0 && !problem.key_indices.is_64_bit)) return kSkipped;
    const u32 keys = Head::kHasOwnKeys ? sequence.keys : problem.whole.keys;
    if (high > 0 || static_cast<u32>(low_) >= keys) return kBad;
    const int key = low_ - (Head::kHasOwnKeys ? 0 : head.first_key_row());
    return sequence.seen_by<Head::kOwnVariant>(query).holds(key) ? key : kSkipped;
  }

 private:
  int low_ = 0;
  int high_ = -1;
};

/// Whether its length makes all queries of the request bad.
template <class Head>
__forceinline__ bool has_bad_length(const ForwardProblem& problem, const Head& head) {
  return Head::kPaged && head.is_in_batch(problem) && exceeds_cache(problem, head.batch);
}

}  // namespace tileattn::device
