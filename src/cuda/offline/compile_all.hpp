#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/compiler.hpp"

namespace tileattn::cuda {

/// The cubin of each source, through the cache and on every core. `progress` may be empty. It is
/// called on the caller's thread, at least ten times a second, and may throw to stop.
std::vector<runtime::Cubin> compile_all(std::span<const runtime::KernelSource> sources,
                                        std::string_view architecture,
                                        const std::function<void(int done, int total)>& progress);

}  // namespace tileattn::cuda
