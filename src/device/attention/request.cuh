#pragma once

#include "device/attention/sample_head.cuh"

namespace tileattn::device {

/// A sequence, as the kernels that decode see it.
template <Element kElement, Variant kVariant>
struct Request : SampleHead<kElement, kVariant> {
  __forceinline__ Request(const ForwardProblem& problem, int index, int used) {
    this->batch = index;
    this->place(problem, this->read_query_rows(problem, used), this->read_key_rows(problem, used));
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

 private:
  explicit __forceinline__ Request(int index) { this->batch = index; }
};

}  // namespace tileattn::device
