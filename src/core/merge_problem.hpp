#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/shared/merge_arguments.hpp"
#include "tileattn/merge.hpp"

namespace tileattn {

inline constexpr std::size_t kMergePartsPerLaunch = device::MergeArguments::kMostParts;

/// A merge that has been validated. Packed tensors are one sequence.
struct MergeProblem {
  DType dtype = DType::fp32;
  Device device;
  std::int64_t batch = 0;
  std::int64_t seq = 0;
  std::int64_t heads = 0;
  std::int64_t dim = 0;

  std::vector<device::MergePart> parts = {};
  device::MergePair<char> result = {};
  float* workspace = nullptr;

  [[nodiscard]] std::int64_t rows() const {
    // The other sizes of an empty tensor may be so large that their product overflows.
    return seq == 0 || heads == 0 ? 0 : batch * seq * heads;
  }

  /// Between launches each element has at most its value, a peak and a total to itself.
  [[nodiscard]] std::size_t workspace_bytes() const {
    if (device.kind == Device::Kind::cpu || parts.size() <= kMergePartsPerLaunch) return 0;
    return 3 * sizeof(float) * rows() * dim;
  }
};

}  // namespace tileattn
