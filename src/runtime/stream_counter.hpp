// A counter for each stream, which spares a launch the allocation and clearing of its own.
#pragma once

#include <cstdint>

#include "runtime/kernel.hpp"

namespace tileattn::runtime {

/// Whether the stream's work goes into a graph, which may then run on any stream.
bool is_recording(void* stream);

/// A number in the memory of the stream's context. It is 0 when the stream's next launch starts,
/// and that must leave it so. Null while the stream is recording, and if there is no room for it.
std::uint32_t* counter_of(void* stream, const Kernel& user);

}  // namespace tileattn::runtime
