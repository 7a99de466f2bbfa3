// The backward pass between its GEMMs, for one block of a warp's scores:
//
//   P = exp(S - LSE)      dS = P (dP - delta)
//
// The scale, and dropout's gain in dV, are left for when the sums are complete.
#pragma once

#include "device/attention/dropout.cuh"
#include "device/attention/mask.cuh"
#include "device/attention/row_stats.cuh"
#include "device/attention/score_function.cuh"

namespace tileattn::device {

/// Marks a number as dropped. That takes its sign, unless score_mod needs that. It then takes a bit
/// that survives the kernels' ways of passing P on.
template <Variant kVariant>
struct DropoutMark {
  static constexpr u32 kBit = 1 << 8;

  static __forceinline__ float put_on(float x, bool is_dropped) {
    if constexpr (!has_function_slope<kVariant>()) return is_dropped ? -x : x;
    return x != x ? x : as_float((bits_of(x) + kBit & ~(2 * kBit - 1)) | (is_dropped ? kBit : 0));
  }
  static __forceinline__ bool is_on(float x) {
    return has_function_slope<kVariant>() ? (bits_of(x) & kBit) != 0 : x < 0;
  }
  static __forceinline__ float without(float x) {
    return has_function_slope<kVariant>() ? as_float(bits_of(x) & ~kBit) : ptx::abs(x);
  }
};

/// Computes P again from the row statistics. It starts its loads when it is made, so make it early.
/// kOftenPartial and `kept_bias` are those of ScoreFunction.
template <Element kElement, Variant kVariant, class Scores, Wrt kWrt = Wrt::product,
          bool kOftenPartial = false>
class RecomputedSoftmax {
 public:
  __forceinline__ RecomputedSoftmax(
      const BackwardProblem& problem, const SequenceHead<kElement, kVariant>& head, int first_query,
      int first_key, const BiasOperand<kElement, kVariant, Scores>* kept_bias = nullptr)
      : problem_(problem),
        sequence_(head.sequence(problem.forward)),
        first_query_(first_query),
        first_key_(first_key),
        score_function_(problem.forward, head, first_query, first_key, kept_bias),
        dropout_(problem.forward, head, first_query, first_key) {}

  /// Returns the P that met V. In place of the raw scores it leaves what differentiate() needs: P
  /// times the score function's derivative, with a DropoutMark. `signed_p` gets the same without
  /// the derivative.
  template <class Stats>
  __forceinline__ Scores apply_to(Scores& scores, const Stats& stats, bool needs_mask,
                                  Scores* signed_p = nullptr) const {
    const auto hide = [&] {
      if (!needs_mask) return;
      mask<kVariant>(scores, sequence_, first_query_, first_key_);
      if constexpr (kVariant.listed) score_function_.apply_mask_mod(scores);
    };
    return apply_masked(scores, stats, hide, signed_p);
  }

  /// The same in a kernel that reads bitmaps if it is listed.
  template <class Stats, int kWarps>
  __forceinline__ Scores apply_to(Scores& scores, const Stats& stats, bool needs_mask,
                                  const ListedMask<Scores, kWarps>& listed) const {
    if constexpr (kVariant.listed) {
      return apply_masked(scores, stats, [&] {
        listed.template apply_to<kVariant>(scores, problem_.forward, sequence_,
                                           score_function_.corner(), first_key_);
      });
    } else {
      return apply_to(scores, stats, needs_mask);
    }
  }

 private:
  /// hide() masks the scores.
  template <class Stats, class Hide>
  __forceinline__ Scores apply_masked(Scores& scores, const Stats& stats, Hide hide,
                                      Scores* signed_p = nullptr) const {
    const bool has_maxima = stats.has_maxima();
    const auto chain_rule = score_function_.template apply_with_derivative<kWrt>(scores);
    hide();
    if constexpr (kVariant.score_mod) hide_missing_queries(scores);
    if (has_maxima) [[unlikely]] {
      with_row_numbers<Scores>(stats.maxima(problem_.stats),
                               [&](int i, int j, float max) { scores(i, j) -= max; });
    }

    Scores p;
    const auto shifts = [&](int i) { return stats.shifts(i); };
    with_row_numbers<Scores>(shifts, [&](int i, int j, float shift) {
      float& score = scores(i, j);
      p(i, j) = ptx::exp2(ptx::fma(score, problem_.forward.scalars.unit_log2, shift));
      score = chain_rule(i, j, p(i, j));
      const bool is_dropped = kVariant.dropout && !dropout_.keeps(i, j);
      if (signed_p != nullptr) (*signed_p)(i, j) = is_dropped ? -p(i, j) : p(i, j);
      if (is_dropped) p(i, j) = 0;
      if constexpr (kVariant.dropout) score = DropoutMark<kVariant>::put_on(score, is_dropped);
    });
    return p;
  }

  /// Their shift of -inf would not cancel a NaN that score_mod gives them.
  __forceinline__ void hide_missing_queries(Scores& scores) const {
    const Range rows = Range{0, sequence_.queries}.from(first_query_);
    if (!rows.covers({0, Scores::kRows})) [[unlikely]] {
      const u32 own = lane_afresh();
      for_each_entry<Scores>([&](int i, int j) {
        if (!rows.holds(Scores::row(i, own))) scores(i, j) = -ptx::infinity();
      });
    }
  }

  const BackwardProblem& problem_;
  const Sequence& sequence_;
  int first_query_;
  int first_key_;
  ScoreFunction<kElement, kVariant, Scores, kOftenPartial> score_function_;
  DropoutMask<Scores> dropout_;
};

/// Turns dP into dS. `saved_p` is what RecomputedSoftmax::apply_to() left.
template <Variant kVariant, class Scores, class Stats>
__forceinline__ void differentiate(Scores& gradients, const Scores& saved_p, const Stats& stats,
                                   const ForwardProblem& problem) {
  const auto deltas = [&](int i) { return stats.deltas(i); };
  with_row_numbers<Scores>(deltas, [&](int i, int j, float delta) {
    const float p = saved_p(i, j);
    float& gradient = gradients(i, j);
    if constexpr (kVariant.dropout) {
      using Mark = DropoutMark<kVariant>;
      gradient =
          Mark::without(p) * ptx::fma(gradient, Mark::is_on(p) ? 0 : problem.dropout.gain, -delta);
    } else {
      gradient = p * (gradient - delta);
    }
  });
}

}  // namespace tileattn::device
