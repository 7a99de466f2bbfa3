// Reading a caller's device memory on the host.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/gpu.hpp"

namespace tileattn::runtime {

/// Waits for all that is queued. False, at once, if the stream is recording a graph.
[[nodiscard]] bool wait_for_stream(const Gpu& gpu, void* stream);

void read_back(const Gpu& gpu, const void* source, std::span<std::byte> destination);

}  // namespace tileattn::runtime
