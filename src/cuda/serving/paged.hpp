#pragma once

#include <cstddef>
#include <vector>

#include "core/problem.hpp"
#include "runtime/compiler.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

/// For a non-empty problem that has a cache.
std::size_t paged_workspace_bytes(const Problem& problem);

/// Queues it on a stream of its device.
void attention_paged(Problem problem, const KernelChoice& choice, void* stream);

/// The kernel that follows a forward kernel, and makes the rows of bad requests NaN.
runtime::KernelSource spoiling_source(const Problem& problem);

/// The kernels of calls like this one with any group of heads, where long requests get `config`.
std::vector<runtime::KernelSource> paged_sources(const Problem& problem, const Config& config);

}  // namespace tileattn::cuda
