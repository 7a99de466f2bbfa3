#include "runtime/cache_folder.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "runtime/cache_entry.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/trusted_folder.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;

fs::path nearest_existing(fs::path path) {
  while (path.has_relative_path() && access(path.c_str(), F_OK) != 0) path = path.parent_path();
  return path.empty() ? "." : path;
}

[[noreturn]] void fail_to_write(const fs::path& folder, std::string_view reason) {
  fail("cannot write kernels to ", folder.string(), ": ", reason);
}

}  // namespace

fs::path required_cache_folder() {
  if (auto folder = cache_folder()) return *folder;
  fail("there is no cache folder, because HOME is not set. Set TILEATTN_CACHE_DIR.");
}

bool fill_entry(const fs::path& folder, const KernelSource& source, std::string_view architecture) {
  const CacheKey key(source, architecture);
  const auto stored = read_trusted_file(folder, key.file_name);
  if (stored && decode_entry(key, *stored)) return false;

  if (const auto obstacle = obstacle_to_caching(folder); !obstacle.empty()) {
    fail_to_write(folder, obstacle);
  }
  const std::string entry = encode_entry(key, compile(source, architecture));
  if (!write_trusted_file(folder, key.file_name, entry)) {
    fail_to_write(folder, "its disk is full, or takes no new files");
  }
  return true;
}

std::string obstacle_to_caching(const fs::path& folder) {
  const fs::path existing = nearest_existing(folder);
  struct stat status{};
  if (stat(existing.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) {
    return "it, or a part of its path, is not a folder";
  }
  if (existing == folder && !is_trusted(status)) {
    return "another user owns it or can write to it; run `chmod go-w` on it, or name another";
  }
  if (access(existing.c_str(), W_OK | X_OK) != 0) return std::generic_category().message(errno);
  return {};
}

CacheUsage usage_of(const fs::path& folder) {
  CacheUsage usage;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    std::error_code gone;
    const std::uintmax_t bytes = file->file_size(gone);
    if (gone || file->path().extension() != ".kernel") continue;
    ++usage.entries;
    usage.bytes += bytes;
  }
  return usage;
}

}  // namespace tileattn::runtime
