// The files of the cubin cache. They will be run as code, so a folder or a file is trusted only if
// it belongs to this user or to root, and nobody else can write to it.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/compiler.hpp"

namespace tileattn::runtime {

/// Everything that decides a cubin, except the compiler's version: that is left out so that a
/// precompiled cache works without a compiler.
struct CacheKey {
  CacheKey(const KernelSource& source, std::string_view architecture);

  std::string text;
  std::string file_name;
};

/// The entry holds the whole key, so two keys with one file name are never confused.
std::string encode_entry(const CacheKey& key, const Cubin& cubin);

/// Nothing if the entry is damaged, is in another format or belongs to another key.
std::optional<Cubin> decode_entry(const CacheKey& key, std::string_view entry);

bool is_trusted(const struct stat& status);

/// Nothing if the file is missing or unreadable, or if it or the folder is not trusted.
std::optional<std::string> read_trusted_file(const std::filesystem::path& folder,
                                             const std::string& name);

/// Replaces the file atomically, and creates the folder, private to this user, if it is missing.
/// False if the folder is read-only, full or not trusted.
[[nodiscard]] bool write_trusted_file(const std::filesystem::path& folder, const std::string& name,
                                      std::string_view bytes);

}  // namespace tileattn::runtime
