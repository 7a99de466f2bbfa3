#pragma once

#include <vector>

#include "runtime/card.hpp"
#include "runtime/compiler.hpp"
#include "tileattn/precompile.hpp"

namespace tileattn::cuda {

/// Every kernel that a call within the filters and features can get on the card, each once. Throws
/// if a filter is impossible, or leaves nothing of a config that was named.
std::vector<runtime::KernelSource> reachable_kernels(const runtime::Card& card,
                                                     const PrecompileOptions& filters);

}  // namespace tileattn::cuda
