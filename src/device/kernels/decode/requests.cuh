// The requests among which a warp of the decode kernel finds its work tiles.
//
// Finding them takes longer than a short request's keys do. So if a lane has at most one request,
// the warp does it while earlier kernels still run, from the lengths as they stand. Those seldom
// change, and it checks them later, while its first keys are on their way.
#pragma once

#include "device/attention/request.cuh"
#include "device/shared/decode_arguments.hpp"

namespace tileattn::device {

constexpr Variant peeking(Variant variant) {
  variant.peeks = true;
  return variant;
}

/// In this order, because the forward kernel that runs beside this one relies on its wait.
__forceinline__ void follow_earlier_kernels() {
  ptx::wait_for_earlier_kernels();
  ptx::let_later_kernels_start();
}

/// For a whole warp. The requests are numbered from the first of `batch`.
template <Element kElement, Variant kVariant>
class DecodeRequests {
 public:
  using Head = Request<kElement, kVariant>;
  using Guess = Request<kElement, peeking(kVariant)>;
  static constexpr int kMostGuessed = 32;

  /// A block `is_early` if it may start before earlier kernels end.
  __forceinline__ DecodeRequests(const ForwardProblem& problem, Range batch, bool is_early)
      : problem_(problem),
        batch_(batch),
        are_guessed_(ptx::kHasDependentLaunch && is_early && size() <= kMostGuessed) {
    if (are_guessed_) {
      guess_ = Guess(problem, own(), used_sequences<peeking(kVariant)>(problem)).own_sequence;
    } else {
      follow_earlier_kernels();
      used_ = used_sequences<kVariant>(problem);
    }
  }

  [[nodiscard]] __forceinline__ int size() const { return batch_.end - batch_.begin; }

  /// Until they are confirmed. Whatever the guess, its rows and keys lie within the tensors.
  [[nodiscard]] __forceinline__ bool are_guessed() const { return are_guessed_; }

  /// While they are guessed, `index` must be the lane's number.
  [[nodiscard]] __forceinline__ Head of_lane(int index) const {
    return are_guessed_ ? Head(batch_.begin + index, guess_) : read(batch_.begin + index);
  }

  [[nodiscard]] __forceinline__ Head of_warp(int index) const {
    if (!are_guessed_) return read(batch_.begin + index);
    Sequence sequence = guess_;
    const auto take = [&](auto&... fields) {
      ((fields = static_cast<int>(ptx::broadcast(fields, index))), ...);
    };
    take(sequence.first_query_row, sequence.first_key_row, sequence.queries, sequence.keys,
         sequence.offset, sequence.seen_by_first.begin, sequence.seen_by_first.end);
    return {batch_.begin + index, sequence};
  }

  /// Ends the guessing. False if a guess was wrong, and then all that followed from it is void.
  __forceinline__ bool confirm() {
    bool were_right = true;
    if (are_guessed_) {
      follow_earlier_kernels();
      used_ = used_sequences<kVariant>(problem_);
      were_right = !ptx::any_lane(read(own()).own_sequence != guess_);
    }
    are_guessed_ = false;
    guess_ = {};  // which frees its registers
    return were_right;
  }

 private:
  [[nodiscard]] __forceinline__ Head read(int request) const { return {problem_, request, used_}; }

  [[nodiscard]] __forceinline__ int own() const {
    return min_of(batch_.begin + static_cast<int>(lane_afresh()), batch_.end - 1);
  }

  const ForwardProblem& problem_;
  Range batch_;
  bool are_guessed_;
  int used_ = 0;
  Sequence guess_{};  // of the lane's request
};

}  // namespace tileattn::device
