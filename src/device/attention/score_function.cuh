// The score function, which is all that happens to q·k before the softmax, and its derivative.
// Every kernel gets both from here. In order: the softcap, the bias, ALiBi, score_mod and the
// caller's masks.
//
// The last factor that the scores need is left to the softmax, which multiplies anyway. So the
// scores here are logits divided by Scalars::unit.
#pragma once

#include "device/attention/kept_scores.cuh"
#include "device/attention/score_operand.cuh"
#include "device/attention/visible_keys.cuh"

namespace tileattn::device {

/// A derivative is with respect to q·k, to the bias, or to what score_mod gives.
enum class Wrt { product, bias, result };

template <Element kElement, Variant kVariant, class Scores>
using BiasOperand =
    ScoreOperand<Scores, kVariant.bias == Bias::fp32 ? kFloatBytes : bytes_of(kElement)>;

/// For one block of a warp's scores. It starts its loads when it is made, so make it early.
/// kOftenPartial is for kernels in which most blocks end past the keys.
template <Element kElement, Variant kVariant, class Scores, bool kOftenPartial = false>
class ScoreFunction {
 public:
  /// A caller that keeps the block's bias in registers passes it as `kept_bias`.
  __forceinline__ ScoreFunction(const ForwardProblem& problem,
                                const SequenceHead<kElement, kVariant>& tile, int first_query,
                                int first_key,
                                const BiasOperand<kElement, kVariant, Scores>* kept_bias = nullptr)
      : ScoreFunction(problem, problem.scalars, tile, first_query, first_key, kept_bias) {
    static_assert(!kVariant.has_scales(), "the head has scalars of its own");
  }

  __forceinline__ ScoreFunction(const ForwardProblem& problem, const Scalars& scalars,
                                const SequenceHead<kElement, kVariant>& tile, int first_query,
                                int first_key,
                                const BiasOperand<kElement, kVariant, Scores>* kept_bias = nullptr)
      : problem_(problem),
        scalars_(scalars),
        block_{tile.batch,
               tile.head,
               first_query,
               problem.whole.queries,
               tile.first_key_row() + first_key,
               Range{0, tile.sequence(problem).keys}.from(first_key)},
        slope_(tile.slope),
        diagonal_(first_query - first_key + tile.sequence(problem).offset),
        corner_(Indices::of(problem, tile, first_query, first_key)) {
    if (kept_bias != nullptr) {
      bias_ = *kept_bias;
    } else if constexpr (kVariant.bias != Bias::none) {
      bias_.template load<kOftenPartial>(problem.bias, block_);
    }
    if constexpr (kVariant.mask == Mask::per_score)
      mask_.template load<kOftenPartial>(problem.mask, block_);
    if constexpr (kVariant.mask == Mask::per_key) load_key_flags();
  }

  __forceinline__ void apply_to(Scores& scores) const {
    apply_built_in<kVariant.softcap>(scores);
    apply_own(scores, [](int /*i*/, int /*j*/, float /*slope*/) {});
  }

  /// The same, and returns the chain rule: f(i, j, x) is x times that score's derivative, which
  /// only score_mod can make negative. The scale is left for when the gradients' sums are complete.
  template <Wrt kWrt>
  __forceinline__ auto apply_with_derivative(Scores& scores) const {
    constexpr bool kHasSlopes = kVariant.softcap && kWrt == Wrt::product;
    Scores slopes;
    if constexpr (kHasSlopes) slopes = cap_with_slopes(scores);
    apply_built_in<kVariant.softcap && !kHasSlopes>(scores);
    apply_own(scores, [&](int i, int j, float slope) {
      slopes(i, j) = kHasSlopes ? slopes(i, j) * slope : slope;
    });
    return [slopes](int i, int j, float x) {
      // The slope of a hidden score may be anything.
      if constexpr (has_function_slope<kVariant>() && kWrt != Wrt::result)
        return x == 0 ? 0 : x * slopes(i, j);
      return kHasSlopes ? x * slopes(i, j) : x;
    };
  }

  /// Calls f(i, j, load, array, entry, partial) for each float that score_mod loads for each score.
  template <class F>
  __forceinline__ void for_each_partial(Scores& products, F f) const {
    apply_built_in<kVariant.softcap>(products);
    for_each_entry<Scores>([&](int i, int j) {
      ScoreModOf<kVariant>::for_each_partial(functions_of(problem_).words, products(i, j),
                                             indices_of(i, j),
                                             [&](auto... partial) { f(i, j, partial...); });
    });
  }

  [[nodiscard]] __forceinline__ Indices corner() const { return corner_; }

  /// apply_to() does this itself, unless the kernel is listed.
  __forceinline__ void apply_mask_mod(Scores& scores) const {
    using MaskMod = MaskModOf<kVariant>;
    const u32* const words = functions_of(problem_).words;
    const IndexRanges all(corner_, corner_.moved(Scores::kRows - 1, Scores::kColumns - 1));
    KeptScores<Scores>::template of<1>(MaskMod::bounds(words, all, 1), [&](int row, int column) {
      return MaskMod::keeps(words, corner_.moved(row, column));
    }).hide_others(scores);
  }

 private:
  static_assert(Scores::kColumns < 8 * 32 || kVariant.mask != Mask::per_key);

  template <bool kCaps>
  __forceinline__ void apply_built_in(Scores& scores) const {
    const auto distance = static_cast<float>(diagonal_ + Scores::row(0) - Scores::column(0));
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) {
        float& score = scores(i, j);
        if constexpr (kCaps) score = capped(score);
        if constexpr (kVariant.bias != Bias::none) {
          score = ptx::fma(score, scalars_.before_bias, bias(i, j));
        } else if constexpr (kVariant.scales_first) {
          score = ptx::multiply(score, scalars_.before_bias);
        }
        if constexpr (kVariant.alibi) {
          // Each of the lane's rows shares most of these steps with the others.
          const int step = Scores::row(i, 0) - Scores::column(j, 0);
          score = ptx::fma(-slope_, ptx::abs(distance + static_cast<float>(step)), score);
        }
      }
    }
  }

  /// The caller's score_mod and masks. It calls keep_slope(i, j, slope) with the first's
  /// derivatives.
  template <class KeepSlope>
  __forceinline__ void apply_own(Scores& scores, KeepSlope keep_slope) const {
    if constexpr (kVariant.score_mod) {
      for_each_entry<Scores>([&](int i, int j) {
        const auto result =
            ScoreModOf<kVariant>::of(functions_of(problem_).words, scores(i, j), indices_of(i, j));
        scores(i, j) = result.score;
        keep_slope(i, j, result.slope);
      });
    }
    if constexpr (kVariant.mask_mod && !kVariant.listed) apply_mask_mod(scores);
    if constexpr (kVariant.mask == Mask::per_score) hide(scores, mask_);
    if constexpr (kVariant.mask == Mask::per_key) hide_keys(scores);
  }

  /// As constants away from the lane's first, so that equal distances are computed once.
  [[nodiscard]] __forceinline__ Indices indices_of(int i, int j) const {
    return corner_.moved(Scores::row(0), Scores::column(0))
        .moved(Scores::row(i, 0) - Scores::row(0, 0), Scores::column(j, 0));
  }

  [[nodiscard]] __forceinline__ float capped(float score) const {
    return ptx::tanh(score * scalars_.before_cap);
  }

  /// Far from 0, 1 - tanh² would be little but the error of tanh. There it is taken from
  /// exp(-2|x|), in a branch that few blocks need. The slope of a NaN is 0.
  __forceinline__ Scores cap_with_slopes(Scores& scores) const {
    constexpr float kFar = 2;
    Scores slopes;  // at first |x|
    float largest = 0;
    for_each_entry<Scores>([&](int i, int j) {
      slopes(i, j) = ptx::abs(scores(i, j) * scalars_.before_cap);
      largest = ptx::max(largest, slopes(i, j));
      scores(i, j) = capped(scores(i, j));
    });
    const auto near = [&](int i, int j) {
      return ptx::saturated_fma(-scores(i, j), scores(i, j), 1);
    };
    if (ptx::any_lane(largest > kFar)) [[unlikely]] {
      for_each_entry<Scores>([&](int i, int j) {
        const float sum = 1 + ptx::abs(scores(i, j));
        const float far = ptx::exp2(-2 * kLog2e * slopes(i, j)) * sum * sum;
        slopes(i, j) = slopes(i, j) > kFar ? far : near(i, j);
      });
    } else {
      for_each_entry<Scores>([&](int i, int j) { slopes(i, j) = near(i, j); });
    }
    return slopes;
  }

  [[nodiscard]] __forceinline__ float bias(int i, int j) const {
    if constexpr (kVariant.bias == Bias::fp32) {
      return as_float(static_cast<u32>(bias_.pair(i, j) >> 32 * (j % 2)));
    } else {
      return ptx::unpack<kElement>(bias_.pair(i, j), j % 2);
    }
  }

  template <class Flags>
  static __forceinline__ void hide(Scores& scores, const Flags& flags) {
    for_each_entry<Scores>([&](int i, int j) {
      if ((flags.pair(i, j) & 0xff << 8 * (j % 2)) == 0) scores(i, j) = -ptx::infinity();
    });
  }

  /// Padding leaves most blocks whole, which one load a lane can tell. It reads the aligned words
  /// that hold the block's flags, if they lie within the keys.
  __forceinline__ void load_key_flags() {
    const char* first = block_.row_of(problem_.mask, 0);
    const int skew = static_cast<int>(reinterpret_cast<u64>(first) % 8);
    const Range words{-skew, Scores::kColumns + (skew > 0 ? 8 - skew : 0)};
    const int own = min_of(words.begin + 8 * static_cast<int>(lane()), words.end - 8);
    const bool can_read = problem_.mask.key_stride == 1 && block_.keys.covers(words);
    key_flags_ = can_read ? ptx::load_bits<8>(first + own) : 0;
  }

  __forceinline__ void hide_keys(Scores& scores) const {
    constexpr u64 kLowBits = 0x0101010101010101;
    if (ptx::any_lane((key_flags_ & kLowBits) != kLowBits)) [[unlikely]] {
      ScoreOperand<Scores, 1, 1> flags;
      flags.template load<kOftenPartial>(problem_.mask, block_);
      hide(scores, flags);
    }
  }

  const ForwardProblem& problem_;
  const Scalars& scalars_;
  ScoreBlock block_;
  float slope_;
  int diagonal_;  // the first query's position, counted from the first key
  Indices corner_;
  BiasOperand<kElement, kVariant, Scores> bias_;
  ScoreOperand<Scores, 1> mask_;
  u64 key_flags_;
};

/// The same for one product, in a kernel whose keys are not consecutive.
template <Element kElement, Variant kVariant>
__forceinline__ float single_score(const ForwardProblem& problem, const Scalars& scalars,
                                   const SequenceHead<kElement, kVariant>& sequence, int head,
                                   int query, int key, float score) {
  if constexpr (kVariant.softcap) score = ptx::tanh(score * scalars.before_cap);
  if constexpr (kVariant.bias != Bias::none) {
    const char* const bias = entry_of(problem.bias, sequence, head, query, key);
    score = ptx::fma(score, scalars.before_bias,
                     load_number<kElement>(bias, kVariant.bias == Bias::fp32));
  } else if constexpr (kVariant.scales_first) {
    score = ptx::multiply(score, scalars.before_bias);
  }
  if constexpr (kVariant.alibi) {
    const float slope = read_of_head<kElement>(problem.slopes, sequence.batch, head) / scalars.unit;
    const auto distance = static_cast<float>(query - key + sequence.own_sequence.offset);
    score = ptx::fma(-slope, ptx::abs(distance), score);
  }
  return keeps_key(problem, sequence, head, query, key) ? score : -ptx::infinity();
}

}  // namespace tileattn::device
