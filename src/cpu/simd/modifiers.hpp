// What turns a product q·k into a score: the scale, the softcap, ALiBi, the bias and the mask.
#pragma once

#include <numbers>

#include "core/problem.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/strided.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

/// Good to a few last places even near 0, where a large softcap puts every score.
inline Floats tanh(Floats x) {
  constexpr auto kToExponent = static_cast<float>(-2 * std::numbers::log2e);
  const Floats decay = exp2(abs(x) * kToExponent);
  const Floats square = x * x;
  // There 1 - decay would cancel, so Lambert's continued fraction takes over.
  const Ints small = square < 0.25F;
  const Floats above = small ? x * (10 * square + 105) : x < 0 ? decay - 1 : 1 - decay;
  const Floats below = small ? (square + 45) * square + 105 : 1 + decay;
  return above / below;
}

/// One query row's part of the operands that differ from row to row.
struct RowTerms {
  Index position;
  float slope;
  Index bias_offset;  ///< of key 0, in elements
  Index mask_offset;
};

class ScoreModifiers {
 public:
  explicit ScoreModifiers(const Problem& problem)
      : problem_(&problem),
        scale_(Scale::split(problem.scale)),
        softcap_(static_cast<float>(problem.softcap)),
        has_alibi_(problem.alibi_slopes.data != nullptr),
        has_bias_(problem.bias.data != nullptr),
        has_mask_(problem.mask.data != nullptr) {
    if (!scales_early()) return;
    early_scale_ = static_cast<float>(scale_.of_scores);
    scale_.of_scores = 1;
  }

  /// What is left for the queries and for the softmax to apply.
  [[nodiscard]] const Scale& scale() const { return scale_; }

  /// Whether scale_and_cap() is needed. If not, the softmax applies the scale for free.
  [[nodiscard]] bool scales_early() const { return softcap_ != 0 || has_alibi_ || has_bias_; }

  /// Whether apply_terms() is needed.
  [[nodiscard]] bool has_terms() const { return has_alibi_ || has_bias_ || has_mask_; }

  [[nodiscard]] Floats scale_and_cap(Floats products) const {
    const Floats scores = products * early_scale_;
    return softcap_ == 0 ? scores : softcap_ * tanh(scores / softcap_);
  }

  [[nodiscard]] bool caps() const { return softcap_ != 0; }

  /// The softcap's derivative where it gave `capped`.
  [[nodiscard]] Floats cap_slope(Floats capped) const {
    const Floats ratio = capped / softcap_;
    return (1 - ratio) * (1 + ratio);
  }

  /// Takes one row's scores for the keys from `key` on, of which `left` exist.
  [[nodiscard]] Floats apply_terms(Floats scores, const RowTerms& row, Index key,
                                   Index left) const {
    if (has_alibi_) {
      const Floats lanes = __builtin_convertvector(lane_numbers(), Floats);
      scores -= row.slope * abs(static_cast<float>(row.position - key) - lanes);
    }
    if (has_bias_) scores += load_along_keys(problem_->bias, row.bias_offset, key, left);
    if (has_mask_) {
      const Floats keeps = load_along_keys(problem_->mask, row.mask_offset, key, left);
      scores = keeps == 0 ? broadcast(-kInfinity) : scores;
    }
    return scores;
  }

 private:
  const Problem* problem_;
  Scale scale_;
  float early_scale_ = 1;
  float softcap_;
  bool has_alibi_;
  bool has_bias_;
  bool has_mask_;
};

}  // namespace tileattn::cpu::TILEATTN_ISA
