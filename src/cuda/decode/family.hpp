// The decode family, for requests of a few queries: a split-KV kernel whose warps take equal,
// stream-K partitions of all keys, and a kernel that combines the splits.
#pragma once

#include "cuda/common/family.hpp"

namespace tileattn::cuda::decode {

class DecodeFamily final : public KernelFamily {
 public:
  [[nodiscard]] const char* obstacle(const ProblemShape& shape,
                                     const runtime::Gpu& gpu) const override;
  [[nodiscard]] double cost(const ProblemShape& shape, const runtime::Gpu& gpu) const override;

  /// Only the GPU knows which requests of a packed batch are short.
  [[nodiscard]] bool leaves_requests(const ProblemShape& shape) const override {
    return shape.packed();
  }

  void add_launches(Plan& plan, const runtime::Gpu& gpu) const override;
};

}  // namespace tileattn::cuda::decode
