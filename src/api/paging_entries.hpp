#pragma once

#include <cstdint>
#include <optional>

#include "core/validate_paging.hpp"

namespace tileattn {

/// check_entries() on any device. On a GPU it waits for the stream, and copies the tensors back.
void read_and_check_entries(const Paging& paging, Requests requests, TokenNames names, void* stream,
                            std::optional<std::int64_t> rotary_positions = std::nullopt);

}  // namespace tileattn
