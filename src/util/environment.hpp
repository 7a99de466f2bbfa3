#pragma once

#include <cstdlib>
#include <filesystem>
#include <optional>

namespace tileattn::runtime {

/// The path in an environment variable. An empty variable counts as unset.
inline std::optional<std::filesystem::path> path_from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

/// tileattn's folder within one of the XDG base folders; nothing if there is no home either.
inline std::optional<std::filesystem::path> user_folder(const char* xdg_variable,
                                                        const char* default_in_home) {
  // The XDG specification says to ignore a relative path.
  if (const auto base = path_from_environment(xdg_variable); base && base->is_absolute()) {
    return *base / "tileattn";
  }
  if (const auto home = path_from_environment("HOME")) return *home / default_in_home / "tileattn";
  return std::nullopt;
}

}  // namespace tileattn::runtime
