#include "runtime/cubin_cache.hpp"

#include <cerrno>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>

#include "runtime/cache_files.hpp"
#include "util/files.hpp"
#include "util/text.hpp"
#include "util/threads.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;

/// What could not be written, so that a second GPU need not compile it again.
class UnstoredCubins {
 public:
  void put(const CacheKey& key, const Cubin& cubin) {
    const std::scoped_lock lock(mutex_);
    cubins_[key.text] = cubin;
  }

  std::optional<Cubin> find(const CacheKey& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = cubins_.find(key.text);
    if (found == cubins_.end()) return std::nullopt;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Cubin> cubins_;
};

UnstoredCubins& unstored_cubins() {
  // Never destroyed: other threads may still be calling while the process exits.
  static auto* const cubins = new UnstoredCubins;
  return *cubins;
}

fs::path nearest_existing(fs::path path) {
  while (path.has_relative_path() && access(path.c_str(), F_OK) != 0) path = path.parent_path();
  return path.empty() ? "." : path;
}

[[noreturn]] void fail_to_write(const fs::path& folder, std::string_view reason) {
  fail("cannot write kernels to ", folder.string(), ": ", reason);
}

}  // namespace

std::optional<fs::path> cache_folder() {
  if (auto chosen = path_from_environment("TILEATTN_CACHE_DIR")) return chosen;
  return user_folder("XDG_CACHE_HOME", ".cache");
}

Cubin cached_cubin(const KernelSource& source, std::string_view architecture) {
  const KeyLock lock(CacheKey(source, architecture).text);
  if (auto cubin = find_cubin(source, architecture)) return std::move(*cubin);
  return compile_and_store(source, architecture);
}

std::optional<Cubin> find_cubin(const KernelSource& source, std::string_view architecture) {
  const CacheKey key(source, architecture);
  if (auto cubin = unstored_cubins().find(key)) return cubin;
  const auto folder = cache_folder();
  const auto entry = folder ? read_trusted_file(*folder, key.file_name) : std::nullopt;
  return entry ? decode_entry(key, *entry) : std::nullopt;
}

Cubin compile_and_store(const KernelSource& source, std::string_view architecture) {
  Cubin cubin = compile(source, architecture);
  const CacheKey key(source, architecture);
  const auto folder = cache_folder();
  if (!folder || !write_trusted_file(*folder, key.file_name, encode_entry(key, cubin))) {
    unstored_cubins().put(key, cubin);
  }
  return cubin;
}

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
