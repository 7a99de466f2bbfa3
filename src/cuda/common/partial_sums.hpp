// The gradient of a bias or of the sinks, where several thread blocks add to one entry. Each writes
// an fp32 partial sum to the workspace, and a last kernel adds those up in a fixed order.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "cuda/common/family.hpp"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::cuda {

class PartialSums {
 public:
  using Gradient = SummedGradient BackwardProblem::*;
  using Memory = std::function<char*(const Call&)>;

  /// A kernel writes `sizes` numbers along batch, heads, queries and keys. Along an axis that is
  /// summed they are partial sums, and along the others they are the gradient's entries.
  PartialSums(Gradient gradient, const std::array<std::int64_t, 4>& sizes,
              const std::array<bool, 4>& is_summed);

  /// 0 if each entry has one writer, which then writes the gradient itself.
  [[nodiscard]] std::int64_t bytes() const {
    return terms_ > 1 ? terms_ * entries_ * device::kFloatBytes : 0;
  }

  /// Where that kernel writes, given bytes() of memory.
  [[nodiscard]] device::BroadcastGradient target(const Call& call, char* memory) const;

  /// Adds the launch that sums them, if one is needed.
  void add_final_sum(Plan& plan, int sm_count, Memory memory) const;

 private:
  [[nodiscard]] device::BroadcastGradient gradient_of(const Call& call) const;

  Gradient gradient_;
  std::array<std::int64_t, 4> extents_ = {};  // of the gradient
  std::array<std::int64_t, 4> strides_ = {};  // of the partial sums, in bytes
  std::int64_t entries_ = 1;
  std::int64_t terms_ = 1;  // of each entry
};

}  // namespace tileattn::cuda
