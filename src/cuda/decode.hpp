// The kernels for requests with few queries.
#pragma once

#include <cstddef>
#include <vector>

#include "core/problem.hpp"
#include "runtime/card.hpp"
#include "runtime/compiler.hpp"

namespace tileattn::cuda {

/// A request with more queries is left to a forward kernel. It does not depend on the batch.
int most_decoded(const Problem& problem);

/// Whether some request of the problem may have no more than that.
bool may_decode(const Problem& problem);

std::size_t decode_workspace_bytes(const Problem& problem, const runtime::Card& card);

void launch_decode(const Problem& problem, std::byte* workspace, const runtime::Card& card,
                   void* stream);

std::vector<runtime::KernelSource> decode_sources(const Problem& problem);

}  // namespace tileattn::cuda
