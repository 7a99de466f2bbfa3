// The row statistics of a warp that has all keys of its 16 queries, and so needs no table of them.
//
// It finds delta as the sum of P dP, which is more accurate than dO · O and reads no output. Only a
// row whose output also came from other keys, as after a merge, is read.
#pragma once

#include "device/attention/dropout.cuh"
#include "device/attention/residual.cuh"
#include "device/attention/row_stats.cuh"
#include "device/attention/saved_row.cuh"
#include "device/ptx/async_copy.cuh"

namespace tileattn::device {

/// A SavedRow for each lane, on its way through shared memory. A load into registers that stayed in
/// flight for a whole step would share a scoreboard with others, and be waited for at once.
struct RowStage {
  static constexpr int kBytes = 32 * (sizeof(RowSum) + kFloatBytes);

  u32 address;

  /// Once the lane has read the row before.
  __forceinline__ void copy(const ForwardProblem& problem, int batch, int head, int query) const {
    const bool exists = query < problem.whole.queries;
    const char* const keys = problem.saved.row_sums.at(batch, head, query);
    ptx::copy_word_or_zero(word_at(0), keys, exists);
    ptx::copy_word_or_zero(word_at(1), keys + kFloatBytes, exists);
    ptx::copy_word_or_zero(word_at(2), problem.lse.at(batch, head, query), exists);
    ptx::commit_copies();
  }

  /// Few calls have a `d_lse`, so that is not staged.
  [[nodiscard]] __forceinline__ SavedRow read(const ForwardProblem& problem,
                                              const Tensor<const char>& d_lse, int batch, int head,
                                              int query) const {
    const RowSum keys{load_shared_number(word_at(0)), load_shared_number(word_at(1))};
    const float lse = load_shared_number(word_at(2));
    const bool exists = query < problem.whole.queries;
    SavedRow row{.lse = exists ? lse : -ptx::infinity(), .keys = keys};
    if (d_lse.data != nullptr && exists) {
      row.d_lse = as_float(ptx::load_bits<kFloatBytes>(d_lse.at(batch, head, query)));
    }
    return row;
  }

 private:
  [[nodiscard]] __forceinline__ u32 word_at(int word) const {
    return address + (32 * word + lane()) * kFloatBytes;
  }
};

/// The four lanes of a quad share two rows. The even lanes work out the first and the odd lanes the
/// second, and then they exchange the results.
template <Element kElement, Variant kVariant, class Scores>
class StepStats {
  static_assert(Scores::kLaneRows == 2);
  using Head = SequenceHead<kElement, kVariant>;

 public:
  static __forceinline__ int own_row() { return Scores::row(static_cast<int>(lane() % 2)); }

  /// `row` is the lane's own_row().
  __forceinline__ StepStats(const ForwardProblem& problem, const Head& head, const SavedRow& row)
      : terms_(row, problem.scalars.unit, read_sink<kElement>(problem, head.batch, head.head)),
        has_maxima_(ptx::any_lane(row.is_huge())),
        shifts_(of_both_rows(terms_.shift())) {}

  /// `p` is negated where dropout dropped it, and `gradients` is dP.
  __forceinline__ void find_deltas(const Scores& p, const Scores& gradients,
                                   const BackwardProblem& problem, const Head& head,
                                   int first_query) {
    RowPair sums{};
    RowPair products{};
    for_each_entry<Scores>([&](int i, int j) {
      sums.of[i] += ptx::abs(p(i, j));
      const float kept = kVariant.dropout ? ptx::max(p(i, j), 0) : p(i, j);
      products.of[i] = ptx::fma(kept, gradients(i, j), products.of[i]);
    });
    const float sum = sum_of_own_row(sums);
    float product =
        terms_.product(sum_of_own_row(products) * dropout_gain<kVariant>(problem.forward), sum);
    if (!terms_.has_all_keys(sum)) [[unlikely]] {
      product = terms_.product(multiply_output(problem, head, first_query + own_row()));
    }
    own_delta_ = terms_.delta(product);
    deltas_ = of_both_rows(own_delta_);
  }

  /// The term of all 16 rows in the gradient of the sink.
  [[nodiscard]] __forceinline__ float d_sink() const {
    return sum_of_lanes<32>(lane() % 4 < 2 ? terms_.d_sink(own_delta_) : 0);
  }

  [[nodiscard]] __forceinline__ RowPair shifts(int /*i*/) const { return shifts_; }
  [[nodiscard]] __forceinline__ RowPair deltas(int /*i*/) const { return deltas_; }
  [[nodiscard]] __forceinline__ bool has_maxima() const { return has_maxima_; }
  [[nodiscard]] __forceinline__ auto maxima(const StatsTable& /*table*/) const {
    return [maxima = of_both_rows(terms_.max())](int /*i*/) { return maxima; };
  }

 private:
  static __forceinline__ RowPair of_both_rows(float own) {
    const float other = ptx::shuffle_xor(own, 1);
    return lane() % 2 == 0 ? RowPair{own, other} : RowPair{other, own};
  }

  static __forceinline__ float sum_of_own_row(RowPair parts) {
    const auto [first, second] = parts.of;
    const bool is_odd = lane() % 2 != 0;
    const float half = (is_odd ? second : first) + ptx::shuffle_xor(is_odd ? first : second, 1);
    return half + ptx::shuffle_xor(half, 2);
  }

  /// For one lane. A rolled loop takes few registers from the caller.
  static __forceinline__ OutputProducts multiply_output(const BackwardProblem& problem,
                                                        const Head& head, int query) {
    const auto row_of = [&](const auto& tensor) {
      return tensor.at(ptx::afresh(head.batch), ptx::afresh(head.head), ptx::afresh(query));
    };
    const char* const outs = row_of(problem.forward.out);
    const char* const gradients = row_of(problem.d_out);
    const char* const residuals = row_of(problem.forward.saved.residuals);
    OutputProducts products{};
#pragma unroll 1
    for (int column = 0; column < problem.forward.dim_v; ++column) {
      const float out = load_number<kElement>(outs + bytes_of(kElement, column), false);
      const float gradient = load_number<kElement>(gradients + bytes_of(kElement, column), false);
      const u32 residual = ptx::load_bits<1>(residuals + place_of_residual(column));
      products.rounded = ptx::fma(out, gradient, products.rounded);
      products.unrounded =
          ptx::fma(unrounded<kElement>(out, residual, 0), gradient, products.unrounded);
    }
    return products;
  }

  RowTerms terms_;
  bool has_maxima_;
  RowPair shifts_;
  RowPair deltas_{};
  float own_delta_ = 0;
};

}  // namespace tileattn::device
