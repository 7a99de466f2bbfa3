#pragma once

#include <cstddef>

#include "core/problem.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

/// For a non-empty problem that has a cache.
std::size_t paged_workspace_bytes(const Problem& problem);

/// Queues it on a stream of its device.
void attention_paged(const Problem& problem, const KernelChoice& choice, void* stream);

}  // namespace tileattn::cuda
