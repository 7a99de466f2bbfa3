#include "util/files.hpp"

#include <fcntl.h>
#include <iconv.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <random>
#include <utility>

#include "util/text.hpp"

namespace tileattn {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryPrefix = ".tileattn-partial-";

std::error_code last_error() { return {errno, std::generic_category()}; }

/// Calls `read` or `write` until every byte has moved.
bool transfer_all(auto transfer, const Descriptor& file, auto* bytes, std::size_t size) {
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

/// Converts `text` in place. Returns false if it had to stop early.
bool utf16_to_utf8(std::string& text) {
  std::string utf16 = std::exchange(text, {});
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (converter == reinterpret_cast<iconv_t>(-1)) return false;
  text.resize(2 * utf16.size());
  char* from = utf16.data();
  char* to = text.data();
  std::size_t unread = utf16.size();
  std::size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return unread == 0;
}

}  // namespace

std::optional<fs::path> path_from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<fs::path> user_folder(const char* xdg_variable, const char* default_in_home) {
  // The XDG specification says to ignore a relative path.
  if (const auto base = path_from_environment(xdg_variable); base && base->is_absolute()) {
    return *base / "tileattn";
  }
  if (const auto home = path_from_environment("HOME")) return *home / default_in_home / "tileattn";
  return std::nullopt;
}

std::optional<std::string> Descriptor::read(std::size_t size) const {
  std::string bytes(size, '\0');
  if (!transfer_all(::read, *this, bytes.data(), size)) return std::nullopt;
  return bytes;
}

Folder::Folder(const fs::path& path)
    : Descriptor(open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)), path_(path) {}

std::error_code Folder::write_atomically(const std::string& name, std::string_view bytes,
                                         Permissions permissions) const {
  remove_abandoned_files();

  std::random_device random;  // containers that share a folder also share process ids
  const std::string temporary = concat(kTemporaryPrefix, std::hex, random(), random());
  const bool keeps = permissions == Permissions::keep;
  const Descriptor file(openat(number(), temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                               keeps ? 0666 : 0644));
  if (!file.is_open()) return last_error();
  if (struct stat old{}; keeps && fstatat(number(), name.c_str(), &old, 0) == 0) {
    fchmod(file.number(), old.st_mode & 07777);
  }

  if (transfer_all(write, file, bytes.data(), bytes.size()) && fsync(file.number()) == 0 &&
      renameat(number(), temporary.c_str(), number(), name.c_str()) == 0) {
    return {};
  }
  const std::error_code error = last_error();
  unlinkat(number(), temporary.c_str(), 0);
  return error;
}

void Folder::remove_abandoned_files() const {
  constexpr std::time_t kLongestWriteSeconds = 3600;  // a younger file may have a living writer
  const std::time_t now = std::time(nullptr);
  std::error_code error;
  for (fs::directory_iterator file(path_, error), end; !error && file != end;
       file.increment(error)) {
    const std::string name = file->path().filename();
    struct stat status{};
    if (name.starts_with(kTemporaryPrefix) &&
        fstatat(number(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 &&
        now - status.st_mtime > kLongestWriteSeconds) {
      unlinkat(number(), name.c_str(), 0);
    }
  }
}

DecodedLines decode_lines(std::string_view bytes) {
  const bool is_utf16 = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  std::string text(bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0));
  DecodedLines decoded{.lines = {}, .is_complete = !is_utf16 || utf16_to_utf8(text)};
  // A part of a line could pass for another line.
  if (!decoded.is_complete) text.resize(text.find_last_of("\r\n") + 1);

  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find_first_of("\r\n", start), text.size());
    decoded.lines.push_back(text.substr(start, end - start));
    start = end + (text.compare(end, 2, "\r\n") == 0 ? 2 : 1);
  }
  return decoded;
}

}  // namespace tileattn
