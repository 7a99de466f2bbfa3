// What the forward pass saves for the backward, beside the output and the LSE.
//
// Both of those are too coarse for it. Rounding the output to 16 bits shifts delta = dO · O, and
// with it all of a row's dS alike. And beside a huge maximum, one float loses the softmax's sum.
#pragma once

#include "device/shared/element.hpp"
#include "device/shared/tensor.hpp"

namespace tileattn::device {

/// The exponentials of a row's logits add up to sum · exp(max · unit). A sink is not among them.
struct RowSum {
  float max;  ///< a score, which in a flat row may lag behind the highest
  float sum;
};

/// An output's residual is a byte of its fp32 value, rounded to this bit. That byte ends with the
/// last bit that the 16-bit format keeps, which tells whether the output was rounded up or down.
constexpr int residual_shift(Element element) { return element == Element::bf16 ? 9 : 6; }

/// The value is first multiplied by this, so that fp32 turns subnormal where the 16-bit format
/// does.
constexpr float residual_scale(Element element) { return element == Element::bf16 ? 1 : 0x1p-112F; }

/// On a GPU, each so many columns of a row's residuals lie lane by lane, as a quad holds them.
inline constexpr int kResidualColumns = 32;

/// The relative difference up to which a given LSE is the call's own, and not that of a merge.
inline constexpr float kLseRounding = 0x1p-22F;

struct Saved {
  Tensor<char> residuals;
  Tensor<char> row_sums;
};

}  // namespace tileattn::device
