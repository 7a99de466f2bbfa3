#pragma once

#include <optional>
#include <vector>

#include "tileattn/config.hpp"

namespace tileattn {

/// A search space for autotuning.
enum class Space {
  classic,  ///< the 40 configs per dtype that are usually worth timing
  full,     ///< also larger tiles and more warps, which may spill registers
  ladder,   ///< from the plainest kernel to the default one, one optimisation at a time
  hopper,   ///< the Hopper family; the others belong to the Ampere family
};

/// The valid configs of a space, always in the same order. The default is both dtypes, or fp16 for
/// the ladder. Throws if no kernel has that dtype or d_head.
std::vector<Config> configs(Space space, std::optional<DType> dtype = std::nullopt,
                            int d_head = 128);

}  // namespace tileattn
