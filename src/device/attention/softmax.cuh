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
  using Probabilities = Operand<Scores::kRows, Scores::kColumns>;

  explicit __forceinline__ OnlineSoftmax(const Scalars& scalars) : scalars_(scalars) { restart(); }

  __forceinline__ void restart() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      max_[i] = kLowestFloat;
      sum_[i] = 0;
    }
  }

  /// Gives a block's P, and rescales the output so far to match. Slices of the scores that do not
  /// meet `live` get P = 0.
  template <bool kFirstBlock, class Scores, class Output>
  __forceinline__ auto update(Scores& scores, Output& output, Range live = {0, Scores::kColumns}) {
    raise_max<(kOptimized && !kFirstBlock)>(scores, live, [&](const Factors& factors) {
      if constexpr (!kOptimized) factors.apply(output);
      if constexpr (kOptimized && !kFirstBlock) factors.apply_where_due(output);
    });
    return probabilities(scores, live);
  }

  /// The first half of update(). It calls rescale(Factors), with kSkips only if a max has risen.
  template <bool kSkips, class Scores, class Rescale>
  __forceinline__ void raise_max(Scores& scores, Range live, Rescale rescale) {
    float highest[kLaneRows];
    // Comparing scores as integers takes half the instructions, and is right unless all are
    // negative.
    if constexpr (kOptimized && ptx::kHasMaxOfThree && Scores::kColumns >= 64) {
      find_maxima(highest, scores, live,
                  [](float a, float b, float c) { return ptx::max_of_positive(a, b, c); });
      u32 oddest = 0;  // as unsigned numbers, negative floats are the largest
#pragma unroll
      for (const float own : highest) oddest = max_of(oddest, bits_of(own));
      if (!ptx::any_lane(bits_of(as_float(oddest) * unit()) > bits_of(kLargestShift))) [[likely]] {
        return follow<kSkips>(highest, false, scores, rescale);
      }
    }
    find_maxima(highest, scores, live,
                [](float a, float b, float c) { return kMax(a, kMax(b, c)); });
    bool is_large = !kOptimized;
#pragma unroll
    for (const float own : highest) is_large |= ptx::abs(own * unit()) > kLargestShift;
    follow<kSkips>(highest, ptx::any_lane(is_large), scores, rescale);
  }

  /// The second half.
  template <class Scores>
  __forceinline__ auto probabilities(const Scores& scores, Range live) {
    Probabilities<Scores> p{};
    add(exponentiate(scores, live, rounding_into(p)));
    return p;
  }

  /// The same in place and unrounded, for when the last P is still in use.
  template <class Scores>
  __forceinline__ void exponentiate_in_place(Scores& scores) {
    add(exponentiate(scores, {0, Scores::kColumns}, [&](int i, int j, float first, float second) {
      scores(i, j) = first;
      scores(i, j + 1) = second;
    }));
  }

  /// Multiplies the output by `gain` over the sums, and describes each row. sink_of(i) is the
  /// sink of the lane's row i.
  template <bool kHasSink, class Output, class SinkOf>
  __forceinline__ void finish(Output& output, RowResult (&rows)[kLaneRows], SinkOf sink_of,
                              float gain) const {
    bool has_empty_row = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      rows[i] = RowResult::of<kHasSink>(state_of(i), scalars_.unit, sink_of(i), gain);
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
      sum_[i] = lane_afresh() % 4 == 0 ? states[i].sum : 0;
    }
  }

  /// What is still to be multiplied into a score to make it an exponent.
  [[nodiscard]] __forceinline__ float unit() const { return scalars_.unit_log2; }

 protected:
  struct LaneSums {
    float of_row[kLaneRows];
  };

  [[nodiscard]] __forceinline__ float lane_sum(int i) const { return sum_[i]; }
  [[nodiscard]] __forceinline__ SoftmaxState state_of(int i) const {
    return {max_[i], reduce_quad(sum_[i], [](float a, float b) { return a + b; })};
  }

  /// Calls keep(i, j, first, second) with each live pair of P.
  template <class Scores, class Keep>
  __forceinline__ LaneSums exponentiate(const Scores& scores, Range live, Keep keep) const {
    LaneSums sums;
#pragma unroll
    for (float& sum : sums.of_row) sum = -0.0F;
    for_each_live_pair<Scores>(live, [&](int i, int j) {
      const float first = ptx::exp2(ptx::fma(scores(i, j), unit(), shift_[i]));
      const float second = ptx::exp2(ptx::fma(scores(i, j + 1), unit(), shift_[i]));
      sums.of_row[i] += first + second;
      keep(i, j, first, second);
    });
    return sums;
  }

  template <class P>
  static __forceinline__ auto rounding_into(P& p) {
    return [&p](int i, int j, float first, float second) {
      p.pair(i, j) = ptx::pack<kElement>(first, second);
    };
  }

  __forceinline__ void add(const LaneSums& sums) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sum_[i] += sums.of_row[i];
  }

  /// What the FMA adds to each row's scaled scores.
  __forceinline__ void find_shifts() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) shift_[i] = ptx::multiply(-max_[i], unit());
  }

  /// Whether rounding max · scale would show in P, and at last overflow it.
  [[nodiscard]] __forceinline__ bool is_huge(int i) const {
    return !kOptimized || ptx::abs(shift_[i]) > kLargestShift;
  }

 private:
  static constexpr float kLargestShift = 1024;
  static constexpr auto kMax = [](float a, float b) { return ptx::max(a, b); };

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

  /// Of the lane's scores and the running max.
  template <class Scores, class MaxOfThree>
  __forceinline__ void find_maxima(float (&highest)[kLaneRows], const Scores& scores, Range live,
                                   MaxOfThree max_of_three) const {
    float chains[2][kLaneRows];  // two halve the waits
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) chains[0][i] = chains[1][i] = max_[i];
    for_each_live_pair<Scores>(live, [&](int i, int j) {
      float& chain = chains[j / 2 % 2][i];
      chain = max_of_three(chain, scores(i, j), scores(i, j + 1));
    });
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      highest[i] = max_of_three(chains[0][i], chains[1][i], chains[1][i]);
  }

  /// Makes the `highest` of a quad its running max.
  template <bool kSkips, class Scores, class Rescale>
  __forceinline__ void follow(const float (&highest)[kLaneRows], bool may_be_huge, Scores& scores,
                              Rescale rescale) {
    Factors factors;
    bool has_risen = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      has_risen |= factors.is_due[i] = !kSkips || ptx::any_lane(highest[i] > max_[i]);
    if (!has_risen && !may_be_huge) return find_shifts();
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float raised = reduce_quad(highest[i], kMax);
      factors.factors[i] = ptx::exp2((max_[i] - raised) * unit());
      sum_[i] = ptx::multiply(sum_[i], factors.factors[i]);
      max_[i] = raised;
    }
    rescale(factors);
    find_shifts();
    if (may_be_huge) [[unlikely]] {
      subtract_huge_maxima(scores);
    }
  }

  /// The slower way to shift, which is exact at any magnitude.
  template <class Scores>
  __forceinline__ void subtract_huge_maxima(Scores& scores) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (kOptimized && !ptx::any_lane(is_huge(i))) continue;
      const float subtracted = is_huge(i) ? max_[i] : 0;
      scores.map_row(i, [&](float score) { return score - subtracted; });
      if (is_huge(i)) shift_[i] = -0.0F;
    }
  }

  const Scalars& scalars_;
  float max_[kLaneRows];
  float shift_[kLaneRows];
  float sum_[kLaneRows];  // of this lane's columns only, until the end
};

}  // namespace tileattn::device
