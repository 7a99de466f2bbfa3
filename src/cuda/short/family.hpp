// The short family, for the forward pass of sequences that would leave a tile nearly empty: a warp
// takes one head of one sequence, with all its keys at once.
#pragma once

#include "cuda/common/family.hpp"

namespace tileattn::cuda::short_sequences {

class ShortFamily final : public KernelFamily {
 public:
  [[nodiscard]] const char* obstacle(const ProblemShape& shape,
                                     const runtime::Gpu& gpu) const override;
  [[nodiscard]] double cost(const ProblemShape& shape, const runtime::Gpu& gpu) const override;
  void add_launches(Plan& plan, const runtime::Gpu& gpu) const override;
};

}  // namespace tileattn::cuda::short_sequences
