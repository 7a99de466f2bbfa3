// The family for key_indices, on any GPU and at any head dim. Its tile is one query in the heads of
// a GQA group.
#pragma once

#include "cuda/common/family.hpp"

namespace tileattn::cuda::sparse {

class SparseFamily final : public KernelFamily {
 public:
  [[nodiscard]] const char* obstacle(const ProblemShape& shape,
                                     const runtime::Gpu& gpu) const override;
  [[nodiscard]] double cost(const ProblemShape& shape, const runtime::Gpu& gpu) const override;
  void add_launches(Plan& plan, const runtime::Gpu& gpu) const override;
};

}  // namespace tileattn::cuda::sparse
