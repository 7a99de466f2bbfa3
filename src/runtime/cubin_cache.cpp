#include "runtime/cubin_cache.hpp"

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "runtime/cache_entry.hpp"
#include "runtime/key_lock.hpp"
#include "runtime/trusted_folder.hpp"
#include "util/environment.hpp"

namespace tileattn::runtime {
namespace {

/// What the folder would not take, so that a second GPU need not compile it again.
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

}  // namespace

std::optional<std::filesystem::path> cache_folder() {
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

}  // namespace tileattn::runtime
