// An entry is a format line, then the key, the compiler, its log and the image, each as
// "<size>\n<bytes>\n", then a checksum of all that.
#include "runtime/cache_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <iomanip>

#include "util/files.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormatLine = "tileattn cubin 1\n";
constexpr int kChecksumDigits = 16;
constexpr off_t kLargestFile = off_t{256} << 20;

/// 64-bit FNV-1a. It guards against accidents; the folder's permissions guard against people.
std::string checksum(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return concat(std::hex, std::setfill('0'), std::setw(kChecksumDigits), hash);
}

std::string field(std::string_view bytes) { return concat(bytes.size(), '\n', bytes, '\n'); }

/// Moves the field at the front of `rest` into `bytes`; false if there is no whole field.
bool take_field(std::string_view& rest, std::string& bytes) {
  std::size_t size = 0;
  const auto [digits_end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), size);
  const std::size_t start = digits_end - rest.data() + 1;
  if (error != std::errc() || start > rest.size() || size >= rest.size() - start) return false;
  bytes = rest.substr(start, size);
  rest.remove_prefix(start + size + 1);
  return true;
}

/// Lets a person tell the files apart, whatever the label's length and characters.
std::string file_name_part(std::string_view label) {
  constexpr std::size_t kLongest = 100;
  std::string part(label.substr(0, kLongest));
  std::ranges::replace_if(
      part, [](char c) { return !std::isalnum(c, std::locale::classic()); }, '_');
  return part;
}

/// Warns once of an untrusted folder, whose only symptom would be a slow first call in every
/// process. It avoids warn(), which may throw or wait for Python's lock while a KeyLock is held.
bool is_usable(const Folder& opened, const fs::path& folder) {
  struct stat status{};
  if (!opened.is_open() || fstat(opened.number(), &status) != 0) return false;
  if (is_trusted(status)) return true;
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return false;
  std::fprintf(stderr,
               "tileattn: not caching kernels in %s, because another user owns it or can write to "
               "it. Run `chmod go-w` on it, or set TILEATTN_CACHE_DIR to a folder of your own.\n",
               folder.c_str());
  return false;
}

/// Failures are left for opening the folder to find.
void create_private_folders(const fs::path& folder) {
  fs::path ancestor;
  for (const fs::path& part : folder) {
    ancestor /= part;
    mkdir(ancestor.c_str(), 0700);
  }
}

}  // namespace

CacheKey::CacheKey(const KernelSource& source, std::string_view architecture)
    : text(field(embedded_sources_digest()) + field(source.name) + field(source.text)) {
  for (const std::string& flag : compiler_flags(architecture)) text += field(flag);
  file_name = concat(file_name_part(source.name), '-', file_name_part(architecture), '-',
                     checksum(text), ".kernel");
}

std::string encode_entry(const CacheKey& key, const Cubin& cubin) {
  const std::string body = concat(kFormatLine, field(key.text), field(cubin.compiler),
                                  field(cubin.log), field(cubin.image));
  return body + checksum(body);
}

std::optional<Cubin> decode_entry(const CacheKey& key, std::string_view entry) {
  const std::string opening = concat(kFormatLine, field(key.text));
  if (entry.size() < opening.size() + kChecksumDigits) return std::nullopt;
  std::string_view body = entry.substr(0, entry.size() - kChecksumDigits);
  if (!body.starts_with(opening) || !entry.ends_with(checksum(body))) return std::nullopt;

  body.remove_prefix(opening.size());
  Cubin cubin;
  const bool whole = take_field(body, cubin.compiler) && take_field(body, cubin.log) &&
                     take_field(body, cubin.image);
  if (!whole) return std::nullopt;
  return cubin;
}

bool is_trusted(const struct stat& status) {
  const bool good_owner = status.st_uid == geteuid() || status.st_uid == 0;
  return good_owner && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::optional<std::string> read_trusted_file(const fs::path& folder, const std::string& name) {
  const Folder parent(folder);
  if (!is_usable(parent, folder)) return std::nullopt;

  // Opening a pipe would otherwise wait for a writer.
  const Descriptor file(openat(parent.number(), name.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  if (!file.is_open() || fstat(file.number(), &status) != 0) return std::nullopt;
  if (!S_ISREG(status.st_mode) || !is_trusted(status) || status.st_size > kLargestFile) {
    return std::nullopt;
  }
  return file.read(status.st_size);
}

bool write_trusted_file(const fs::path& folder, const std::string& name, std::string_view bytes) {
  create_private_folders(folder);
  const Folder parent(folder);
  // The folder keeps its files private; opening it up is then enough to share them.
  return is_usable(parent, folder) &&
         !parent.write_atomically(name, bytes, Folder::Permissions::only_owner_writes);
}

}  // namespace tileattn::runtime
