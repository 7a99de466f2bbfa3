// Files are reached through the folder's descriptor, so the folder that was checked is the folder
// that is used.
#include "runtime/trusted_folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <ctime>
#include <random>
#include <system_error>

#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kFolderMode = 0700;
// The folder keeps its files private; opening it up is then enough to share them.
constexpr mode_t kFileMode = 0644;
constexpr off_t kLargestFile = off_t{256} << 20;
constexpr std::string_view kTemporaryPrefix = ".partial-";

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

/// Without a word, the only symptom would be a slow first call in every process. It goes round
/// warn(), whose handler may throw or wait for Python's lock, because callers hold a KeyLock.
void warn_once_of_untrusted(const fs::path& folder) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  std::fprintf(stderr,
               "tileattn: not caching kernels in %s, because another user owns it or can write to "
               "it. Run `chmod go-w` on it, or set TILEATTN_CACHE_DIR to a folder of your own.\n",
               folder.c_str());
}

Descriptor open_folder(const fs::path& folder) {
  return Descriptor(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
}

bool is_usable(const Descriptor& opened, const fs::path& folder) {
  struct stat status{};
  if (!opened.is_open() || fstat(opened.number(), &status) != 0) return false;
  if (is_trusted(status)) return true;
  warn_once_of_untrusted(folder);
  return false;
}

/// Failures are left for opening the folder to find.
void create_private_folders(const fs::path& folder) {
  fs::path ancestor;
  for (const fs::path& part : folder) {
    ancestor /= part;
    mkdir(ancestor.c_str(), kFolderMode);
  }
}

/// Calls `read` or `write` until every byte has moved.
template <class Transfer, class Byte>
bool transfer_all(Transfer transfer, const Descriptor& file, Byte* bytes, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t moved = transfer(file.number(), bytes + done, size - done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

/// Random, because containers that share a folder also share process ids.
std::string temporary_name() {
  std::random_device random;
  return concat(kTemporaryPrefix, std::hex, random(), random());
}

/// Removes what killed writers left. A young file may still have a living writer.
void remove_abandoned_files(const Descriptor& opened, const fs::path& folder) {
  constexpr std::time_t kLongestWriteSeconds = 3600;
  const std::time_t now = std::time(nullptr);
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    const std::string name = file->path().filename();
    struct stat status{};
    if (name.starts_with(kTemporaryPrefix) &&
        fstatat(opened.number(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 &&
        now - status.st_mtime > kLongestWriteSeconds) {
      unlinkat(opened.number(), name.c_str(), 0);
    }
  }
}

}  // namespace

bool is_trusted(const struct stat& status) {
  const bool good_owner = status.st_uid == geteuid() || status.st_uid == 0;
  return good_owner && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::optional<std::string> read_trusted_file(const fs::path& folder, const std::string& name) {
  const Descriptor parent = open_folder(folder);
  if (!is_usable(parent, folder)) return std::nullopt;

  // Opening a pipe would otherwise wait for a writer.
  const Descriptor file(openat(parent.number(), name.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  if (!file.is_open() || fstat(file.number(), &status) != 0) return std::nullopt;
  if (!S_ISREG(status.st_mode) || !is_trusted(status) || status.st_size > kLargestFile) {
    return std::nullopt;
  }

  std::string bytes(status.st_size, '\0');
  if (!transfer_all(read, file, bytes.data(), bytes.size())) return std::nullopt;
  return bytes;
}

bool write_trusted_file(const fs::path& folder, const std::string& name, std::string_view bytes) {
  create_private_folders(folder);
  const Descriptor parent = open_folder(folder);
  if (!is_usable(parent, folder)) return false;
  remove_abandoned_files(parent, folder);

  const std::string temporary = temporary_name();
  const Descriptor file(openat(parent.number(), temporary.c_str(),
                               O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode));
  if (!file.is_open()) return false;

  const bool stored =
      transfer_all(write, file, bytes.data(), bytes.size()) && fdatasync(file.number()) == 0 &&
      renameat(parent.number(), temporary.c_str(), parent.number(), name.c_str()) == 0;
  if (!stored) unlinkat(parent.number(), temporary.c_str(), 0);
  return stored;
}

}  // namespace tileattn::runtime
