#pragma once

#include <cstddef>
#include <optional>

#include "core/problem.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

/// Whether the call gets the decode kernel, given a workspace.
bool is_decoded(const Problem& problem, const KernelChoice& choice);

/// What a non-empty problem has use for. If the stream is known, a call that is not being recorded
/// may need less.
std::size_t attention_workspace_bytes(const Problem& problem, const KernelChoice& choice,
                                      std::optional<void*> stream);

/// Queues it on a stream of its device. Its workspace is null, or has those bytes.
void attention(Problem problem, const KernelChoice& choice, void* stream);

}  // namespace tileattn::cuda
