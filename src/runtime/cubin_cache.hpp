// Compiled kernels, kept on disk between processes. Safe from many threads and processes at once.
// Where the folder cannot be written, they are kept in memory until the process ends.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/compiler.hpp"

namespace tileattn::runtime {

/// TILEATTN_CACHE_DIR, else $XDG_CACHE_HOME/tileattn, else ~/.cache/tileattn; nothing if there is
/// no home either.
std::optional<std::filesystem::path> cache_folder();

/// The stored cubin if there is a valid one, else a newly compiled one, which is then stored.
/// Threads that ask for the same one at once share one compilation.
Cubin cached_cubin(const KernelSource& source, std::string_view architecture);

/// Never compiles, and does not load NVRTC.
std::optional<Cubin> find_cubin(const KernelSource& source, std::string_view architecture);

/// Always compiles, and replaces what was stored.
Cubin compile_and_store(const KernelSource& source, std::string_view architecture);

// The rest is for filling and inspecting a folder. Unlike a call, it reports what is wrong with it.

/// cache_folder(), but throws if there is none.
std::filesystem::path required_cache_folder();

/// Makes sure that the folder holds a valid entry for the kernel, and says whether that took
/// compiling it. Throws if the entry cannot be written.
bool fill_entry(const std::filesystem::path& folder, const KernelSource& source,
                std::string_view architecture);

/// Why entries cannot be added to the folder; empty if nothing is seen to stand in the way.
std::string obstacle_to_caching(const std::filesystem::path& folder);

struct CacheUsage {
  int entries = 0;
  std::uintmax_t bytes = 0;
};

/// Zero for a folder that is missing or unreadable.
CacheUsage usage_of(const std::filesystem::path& folder);

}  // namespace tileattn::runtime
