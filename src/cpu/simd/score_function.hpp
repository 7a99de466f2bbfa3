// The score function, which takes a product q·k through the scale, the softcap, ALiBi, the bias,
// the score_mod and the mask, and its derivative. The forward and the backward know it only through
// this file.
#pragma once

#include <cfloat>
#include <numbers>

#include "core/problem.hpp"
#include "cpu/score_mod.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// The scales of e4m3 inputs can take a factor beyond fp32, and 0 times infinity would be NaN.
inline float finite_factor(double factor) {
  return static_cast<float>(min<double>(factor, FLT_MAX));
}

/// The scale as a product of two factors. The second is positive, so it can wait until the maximum
/// has been subtracted: huge scores cannot overflow then, and masked ones stay -inf.
struct Scale {
  float of_queries;
  double of_scores;

  static Scale split(double scale) {
    constexpr double kTiny = 1e-30;
    if (scale > kTiny) return {.of_queries = 1, .of_scores = scale};
    if (scale < -kTiny) return {.of_queries = -1, .of_scores = -scale};
    return {.of_queries = static_cast<float>(scale / kTiny), .of_scores = kTiny};
  }

  [[nodiscard]] float to_exponent() const { return finite_factor(of_scores * std::numbers::log2e); }
};

/// One query row's part of the operands that differ from row to row.
struct RowTerms {
  Index position;
  float slope;
  Index bias_offset;  ///< of key 0, in elements
  Index mask_offset;
  const Index* chosen;  ///< as in its Sequence
};

struct Transformed {
  Floats scores;
  Floats slopes;  ///< the derivative with respect to the product, over gradient_scale()
};

class ScoreFunction {
 public:
  /// The product of the stored q and k, times `input_scale`, is that of their values.
  ScoreFunction(const Problem& problem, ScoreMod& score_mod, double input_scale = 1)
      : problem_(&problem),
        score_mod_(problem.score_mod != nullptr ? &score_mod : nullptr),
        scale_(Scale::split(problem.scale * input_scale)),
        softcap_(static_cast<float>(problem.softcap)),
        has_alibi_(problem.alibi_slopes.data != nullptr),
        has_bias_(problem.bias.data != nullptr),
        has_mask_(problem.mask.data != nullptr) {
    if (!has_transform()) return;
    product_scale_ = finite_factor(scale_.of_scores);
    scale_.of_scores = 1;
  }

  /// What is left for the queries and for the softmax to apply.
  [[nodiscard]] const Scale& scale() const { return scale_; }

  /// Whether transform() is needed. If not, the softmax applies the scale for free.
  [[nodiscard]] bool has_transform() const {
    return softcap_ != 0 || has_alibi_ || has_bias_ || score_mod_ != nullptr;
  }

  /// Whether transform() can give slopes other than 1.
  [[nodiscard]] bool has_slopes() const { return softcap_ != 0; }

  /// The constant factor of the derivative, which is applied to dQ and dK once, at the end.
  [[nodiscard]] float gradient_scale() const { return static_cast<float>(problem_->scale); }

  /// Whether apply_terms() is needed.
  [[nodiscard]] bool has_terms() const { return has_alibi_ || has_bias_ || has_mask_; }

  /// Null if there is none. It goes between the terms of before_score_mod() and after_score_mod().
  [[nodiscard]] ScoreMod* score_mod() const { return score_mod_; }

  [[nodiscard]] ScoreFunction before_score_mod() const {
    ScoreFunction part = *this;
    part.has_mask_ = false;
    return part;
  }

  [[nodiscard]] ScoreFunction after_score_mod() const {
    ScoreFunction part = *this;
    part.has_alibi_ = part.has_bias_ = false;
    return part;
  }

  /// The part that depends on the product alone. The forward ignores the slopes.
  [[nodiscard, gnu::always_inline]] Transformed transform(Floats products) const {
    const Floats scaled = products * product_scale_;
    if (softcap_ == 0) return {.scores = scaled, .slopes = broadcast(1)};
    const Floats capped = softcap_ * tanh(scaled / softcap_);
    const Floats ratio = capped / softcap_;
    return {.scores = capped, .slopes = (1 - ratio) * (1 + ratio)};
  }

  /// Adds the terms that depend on the position. Takes one row's scores for the keys from `key` on,
  /// of which `left` exist.
  [[nodiscard]] Floats apply_terms(Floats scores, const RowTerms& row, Index key,
                                   Index left) const {
    if (has_alibi_) {
      const Floats lanes = __builtin_convertvector(lane_numbers(), Floats);
      Floats distances = static_cast<float>(row.position - key) - lanes;
      for (int i = 0; row.chosen != nullptr && i < min<Index>(left, kLanes); ++i)
        distances[i] = static_cast<float>(row.position - row.chosen[key + i]);
      scores -= row.slope * abs(distances);
    }
    if (has_bias_)
      scores += load_along_keys(problem_->bias, row.bias_offset, row.chosen, key, left);
    if (has_mask_) {
      const Floats keeps = load_along_keys(problem_->mask, row.mask_offset, row.chosen, key, left);
      scores = keeps == 0 ? broadcast(-kInfinity) : scores;
    }
    return scores;
  }

 private:
  const Problem* problem_;
  ScoreMod* score_mod_;
  Scale scale_;
  float product_scale_ = 1;
  float softcap_;
  bool has_alibi_;
  bool has_bias_;
  bool has_mask_;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
