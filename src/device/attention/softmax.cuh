// The online softmax, in base 2.
//
// Each row keeps its running max, and the sum of its unnormalised probabilities P relative to that.
// P meets V rounded to 16 bits. With the exact max a dominant key's P is 1, which rounds exactly; a
// max that lagged would cost up to 40% more error.
//
// A row's bits depend only on its own scores and on their blocks. Votes merely skip work that would
// change nothing, and every rounding is spelled out.
#pragma once

#include "device/attention/softmax_state.cuh"
#include "device/shared/forward_arguments.hpp"

namespace tileattn::device {

/// The factors that bring a lane's rows of the output under a new running max.
template <int kLaneRows>
struct RowFactors {
  /// Skips each eight rows whose max has stayed, which soon is most.
  template <class Output>
  __forceinline__ void apply_where_due(Output& output) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (is_due[i]) output.scale_row(i, factors[i]);
    }
  }

  /// Without branches, so that the products can hide among the exponentials.
  template <class Output>
  __forceinline__ void apply(Output& output) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) output.scale_row(i, factors[i]);
  }

  float factors[kLaneRows];
  bool is_due[kLaneRows];  ///< alike in all lanes
};

/// kOptimized folds the subtraction into the exponent's FMA, and rescales only where a max has
/// risen. Without it every block subtracts and rescales.
template <Element kElement, int kLaneRows, bool kOptimized = true>
class OnlineSoftmax {
 public:
  using Factors = RowFactors<kLaneRows>;
  template <class Scores>
  using Probabilities = OperandOf<kElement, Scores::kRows, Scores::kColumns>;

  explicit __forceinline__ OnlineSoftmax(const Scalars& scalars) : scalars_(scalars) { restart(); }

  __forceinline__ void restart() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      max_[i] = kLowestFloat;
      sum_[i] = 0;
    }
  }

  /// The same for a segment of e4m3 P. It keeps the max, and so its rescaling stays rare, unless
  /// the last segment's P were near the end of their range.
  __forceinline__ void restart_sums() {
    constexpr float kLeastSum = 16;  // of a lane's 256
    bool is_low = false;
#pragma unroll
    for (float& sum : sum_) {
      is_low |= sum < kLeastSum;
      sum = 0;
    }
    if (ptx::any_lane(is_low)) restart();
  }

  /// Gives a block's P, and rescales the output so far to match. Slices of the scores that do not
  /// meet `live` get P = 0.
  template <bool kFirstBlock, class Scores, class Output>
  __forceinline__ auto update(Scores& scores, Output& output, Range live = {0, Scores::kColumns}) {
    raise_max<kFirstBlock>(scores, output, live);
    return probabilities(scores, live);
  }

  /// Multiplies the output by `gain` over the sums, and describes each row. sink_of(i) is the
  /// sink of the lane's row i.
  template <bool kHasSink, class Output, class SinkOf>
  __forceinline__ void finish(Output& output, RowResult (&rows)[kLaneRows], SinkOf sink_of,
                              float gain) const {
    bool has_empty_row = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      rows[i] = RowResult::of<kHasSink>(state_of(i), scalars_.unit, sink_of(i), gain / kLargestP);
      has_empty_row |= rows[i].keys.sum == 0;
      output.scale_row(i, rows[i].factor);
    }
    if (ptx::any_lane(has_empty_row)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        output.map_row(i, [&](float value) { return rows[i].keys.sum == 0 ? 0.0F : value; });
      }
    }
  }

  /// In place of finish(), if the keys were only a KV split or a segment.
  template <class Output>
  __forceinline__ void finish_split(PartialOutput<Output, kLaneRows>& split) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      split.states[i] = state_of(i);
      const bool saw_nothing = split.states[i].sum == 0;
      if (ptx::any_lane(saw_nothing)) [[unlikely]] {
        split.values.map_row(i, [&](float value) { return saw_nothing ? 0.0F : value; });
      }
    }
  }

  /// The way back, for finish().
  __forceinline__ void resume(const SoftmaxState (&states)[kLaneRows]) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      max_[i] = states[i].max;
      sum_[i] = lane_afresh() % 4 == 0 ? states[i].sum * kLargestP : 0;
    }
  }

  [[nodiscard]] __forceinline__ SoftmaxState state_of(int i) const {
    return {max_[i], reduce_quad(sum_[i], [](float a, float b) { return a + b; }) / kLargestP};
  }

  [[nodiscard]] __forceinline__ float running_max(int i) const { return max_[i]; }

  /// What is still to be multiplied into a score to make it an exponent.
  [[nodiscard]] __forceinline__ float unit() const { return scalars_.unit_log2; }

 protected:
  struct PerRow {
    __forceinline__ float& operator[](int i) { return of_row[i]; }
    __forceinline__ float operator[](int i) const { return of_row[i]; }

    float of_row[kLaneRows];
  };

  [[nodiscard]] __forceinline__ float lane_sum(int i) const { return sum_[i]; }

  /// Of the lane's scores and the running max. Comparing them as integers takes half the
  /// instructions, and is right unless are_odd().
  template <bool kAsIntegers, class Scores>
  [[nodiscard]] __forceinline__ PerRow own_maxima(const Scores& scores, Range live) const {
    const auto max_of_three = [](float a, float b, float c) {
      return kAsIntegers ? ptx::max_of_positive(a, b, c) : kMax(a, kMax(b, c));
    };
    PerRow chains[2]{max_, max_};  // two halve the waits
    for_each_live_pair<Scores>(live, [&](int i, int j) {
      float& chain = chains[j / 2 % 2][i];
      chain = max_of_three(chain, scores(i, j), scores(i, j + 1));
    });
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      chains[0][i] = max_of_three(chains[0][i], chains[1][i], chains[1][i]);
    return chains[0];
  }

  template <class Scores>
  static constexpr bool kTriesIntegers =
      kOptimized && ptx::kHasMaxOfThree && Scores::kColumns >= 64;

  /// Whether any lane has a max that is negative or huge.
  [[nodiscard]] __forceinline__ bool are_odd(const PerRow& maxima) const {
    u32 oddest = 0;  // as unsigned numbers, negative floats are the largest
#pragma unroll
    for (const float own : maxima.of_row) oddest = max_of(oddest, bits_of(own));
    return ptx::any_lane(bits_of(as_float(oddest) * unit()) > bits_of(kLargestShift));
  }

  [[nodiscard]] __forceinline__ bool may_be_huge(const PerRow& maxima) const {
    bool is_large = !kOptimized;
#pragma unroll
    for (const float own : maxima.of_row) is_large |= ptx::abs(own * unit()) > kLargestShift;
    return ptx::any_lane(is_large);
  }

  /// Brings row i's sum from the `old` max to the present one, and gives the factor.
  __forceinline__ float rescale_sum(int i, float old) {
    const float factor = ptx::exp2((old - max_[i]) * unit());
    sum_[i] = ptx::multiply(sum_[i], factor);
    return factor;
  }

  static __forceinline__ PerRow empty_sums() {
    PerRow sums;
#pragma unroll
    for (float& sum : sums.of_row) sum = -0.0F;
    return sums;
  }

  /// Calls keep(i, j, first, second) with each live pair of P, and adds it to the lane's `sums`.
  template <class Scores, class Keep>
  __forceinline__ void exponentiate(const Scores& scores, Range live, PerRow& sums,
                                    Keep keep) const {
    for_each_live_pair<Scores>(live, [&](int i, int j) {
      const float first = ptx::exp2(ptx::fma(scores(i, j), unit(), shift_[i]));
      const float second = ptx::exp2(ptx::fma(scores(i, j + 1), unit(), shift_[i]));
      sums[i] += first + second;
      keep(i, j, first, second);
    });
  }

  template <class Scores>
  __forceinline__ auto probabilities(const Scores& scores, Range live) {
    Probabilities<Scores> p{};
    PerRow sums = empty_sums();
    Scores unrounded;
    exponentiate(scores, live, sums, [&](int i, int j, float first, float second) {
      if constexpr (kElement != Element::e4m3) {
        p.pair(i, j) = ptx::pack<kElement>(first, second);
      } else if (j % 4 == 0) {
        unrounded(i, j) = first;
        unrounded(i, j + 1) = second;
      } else {
        p.pair(i, j / 2 - 1) = to_e4m3(unrounded(i, j - 2), unrounded(i, j - 1), first, second);
      }
    });
    add(sums);
    return p;
  }

  __forceinline__ void add(const PerRow& sums) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sum_[i] += sums[i];
  }

  /// What the FMA adds to each row's scaled scores.
  __forceinline__ void find_shifts() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      shift_[i] = kLargestP == 1 ? ptx::multiply(-max_[i], unit())
                                 : ptx::fma(-max_[i], unit(), kShiftOfMax);
  }

  /// Whether rounding max · scale would show in P, and at last overflow it.
  [[nodiscard]] __forceinline__ bool is_huge(int i) const {
    return !kOptimized || ptx::abs(shift_[i]) > kLargestShift;
  }

  /// The slower way to shift, which is exact at any magnitude.
  template <class Scores>
  __forceinline__ void subtract_huge_maxima(Scores& scores) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (kOptimized && !ptx::any_lane(is_huge(i))) continue;
      const float subtracted = is_huge(i) ? max_[i] : 0;
      scores.map_row(i, [&](float score) { return score - subtracted; });
      if (is_huge(i)) shift_[i] = kShiftOfMax;
    }
  }

  static constexpr auto kMax = [](float a, float b) { return ptx::max(a, b); };

  PerRow max_;
  PerRow shift_;

 private:
  static constexpr float kLargestShift = 1024;
  static constexpr float kLargestP = largest_p(kElement);
  static constexpr float kShiftOfMax = kLargestP == 1 ? -0.0F : log2_of_largest_p(kElement);

  template <class Scores, class F>
  static __forceinline__ void for_each_live_pair(Range live, F f) {
    Scores::for_each_slice([&](Range slice) {
      if (!live.meets(slice)) return;
#pragma unroll
      for (int j = slice.begin / 4; j < slice.end / 4; j += 2) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) f(i, j);
      }
    });
  }

  template <bool kFirstBlock, class Scores, class Output>
  __forceinline__ void raise_max(Scores& scores, Output& output, Range live) {
    if constexpr (kTriesIntegers<Scores>) {
      const PerRow own = own_maxima<true>(scores, live);
      if (!are_odd(own)) [[likely]] {
        return follow<kFirstBlock>(own, false, scores, output);
      }
    }
    const PerRow own = own_maxima<false>(scores, live);
    follow<kFirstBlock>(own, may_be_huge(own), scores, output);
  }

  /// Makes the highest of a quad's `own` its running max.
  template <bool kFirstBlock, class Scores, class Output>
  __forceinline__ void follow(const PerRow& own, bool checks_size, Scores& scores, Output& output) {
    constexpr bool kSkips = kOptimized && !kFirstBlock;
    Factors factors;
    bool has_risen = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      has_risen |= factors.is_due[i] = !kSkips || ptx::any_lane(own[i] > max_[i]);
    if (!has_risen && !checks_size) return find_shifts();
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float old = max_[i];
      max_[i] = reduce_quad(own[i], kMax);
      factors.factors[i] = rescale_sum(i, old);
    }
    if constexpr (!kOptimized) factors.apply(output);
    if constexpr (kSkips) factors.apply_where_due(output);
    find_shifts();
    if (checks_size) [[unlikely]] {
      subtract_huge_maxima(scores);
    }
  }

  const Scalars& scalars_;
  float sum_[kLaneRows];  // of this lane's columns only, until the end
};

}  // namespace tileattn::device
