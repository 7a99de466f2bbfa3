// The short family, for sequences that would leave a tile nearly empty. A warp has all keys of its
// queries at once.
#pragma once

#include "cuda/common/family.hpp"
#include "device/shared/short_arguments.hpp"

namespace tileattn::cuda::short_sequences {

class ShortFamily final : public KernelFamily {
 public:
  [[nodiscard]] const char* obstacle(const ProblemShape& shape,
                                     const runtime::Gpu& gpu) const override;
  [[nodiscard]] double cost(const ProblemShape& shape, const runtime::Gpu& gpu) const override;
  void add_launches(Plan& plan, const runtime::Gpu& gpu) const override;
};

device::ShortConfig config_for(const ProblemShape& shape);
device::Variant variant_for(const ProblemShape& shape);

/// These take only a shape whose forward pass has no obstacle.
const char* backward_obstacle(const ProblemShape& shape, const runtime::Gpu& gpu);
double backward_time(const ProblemShape& shape, runtime::Gpu gpu);
void add_backward_launches(Plan& plan, const runtime::Gpu& gpu);

}  // namespace tileattn::cuda::short_sequences
