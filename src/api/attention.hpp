#pragma once

#include <cstddef>
#include <optional>

#include "core/problem.hpp"
#include "core/validate/attention.hpp"
#include "tileattn/attention.hpp"

namespace tileattn {

/// attention() or, if the inputs have a packing, attention_varlen().
void check_and_run(const Inputs& inputs, const View& out);

/// The same, for a caller who has already checked the problem and its tensors' layouts.
void run_checked(const Problem& problem, const AttentionOptions& options);

/// If the call's stream is known, and is not being recorded, that may be less.
std::size_t checked_attention_workspace_bytes(const Problem& problem,
                                              const AttentionOptions& options,
                                              std::optional<void*> stream = std::nullopt);

}  // namespace tileattn
