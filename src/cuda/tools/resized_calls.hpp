#pragma once

#include <vector>

#include "cuda/backend.hpp"

namespace tileattn::cuda {

/// The kernels that the call gets with other batch sizes and lengths, each once.
std::vector<KernelSpec> kernels_at_any_size(const LoggedCall& call);

/// Loads those of all the calls, on all cores. Returns how many there are.
int load_for_any_size(const std::vector<LoggedCall>& calls);

}  // namespace tileattn::cuda
