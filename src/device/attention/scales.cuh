// The scales of e4m3 inputs never touch an element. Those of q and K join the first factor that the
// scores get, and V's joins the last factor of the output.
#pragma once

#include "device/shared/forward_arguments.hpp"
#include "device/shared/variant.hpp"
#include "device/tile/number.cuh"

namespace tileattn::device {

/// A problem's Scalars and the output's gain, as they are for one head of one sequence.
/// A class that holds a softmax must only refer to this, or it would leave its registers.
template <Variant kVariant>
class HeadScalars {
 public:
  explicit __forceinline__ HeadScalars(const ForwardProblem& problem) : problem_(problem) {}
  __forceinline__ HeadScalars(const ForwardProblem& problem, int batch, int head)
      : problem_(problem) {
    load(batch, head);
  }

  /// The rows outside a packed batch's sequences may ask too.
  __forceinline__ void load(int batch, int head) {
    if constexpr (kIsScaled) {
      constexpr float kLeastUnit = 1e-24F;  // with 0, a mask's -inf would become NaN
      const Scales& scales = problem_.scales;
      const auto read = [&](const Scale& scale) {
        if (scale.data == nullptr || !Range{0, problem_.ragged.batch_size}.holds(batch))
          return scale.number;
        const int kv_head = problem_.group.divide(head).quotient;
        return as_float(ptx::load_bits<4>(scale.data + batch * scale.batch_stride +
                                          kv_head * scale.head_stride));
      };
      const float of_q = read(scales.q);
      const float of_k = read(scales.k);
      const float of_v = read(scales.v);
      const bool are_valid =
          min_of(min_of(of_q, of_k), of_v) >= 0 && of_q + of_k + of_v < ptx::infinity();
      gain_ = are_valid ? of_v : as_float(kNanBits);

      const float factor = are_valid ? ptx::multiply(of_q, of_k) : 1;
      own_ = problem_.scalars;
      if constexpr (kVariant.softcap) {
        own_.before_cap = clamp(own_.before_cap * factor, kLowestFloat, -kLowestFloat);
      } else {
        own_.before_bias *= factor;
      }
      if (scales.join_unit) {
        own_.unit = ptx::max(ptx::multiply(own_.unit, factor), kLeastUnit);
        own_.unit_log2 = ptx::max(ptx::multiply(own_.unit_log2, factor), kLeastUnit * kLog2e);
      }
    }
  }

  /// It follows later calls of load().
  [[nodiscard]] __forceinline__ const Scalars& get() const {
    return kIsScaled ? own_ : problem_.scalars;
  }
  __forceinline__ const Scalars* operator->() const { return &get(); }

  /// NaN if a scale is negative or not finite.
  [[nodiscard]] __forceinline__ float gain() const { return kIsScaled ? gain_ : 1; }

 private:
  static constexpr bool kIsScaled = kVariant.has_scales();

  const ForwardProblem& problem_;
  Scalars own_;
  float gain_;
};

}  // namespace tileattn::device
