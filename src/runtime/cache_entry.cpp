// An entry is a format line, then the key, the compiler, its log and the image, each as
// "<size>\n<bytes>\n", then a checksum of all that.
#include "runtime/cache_entry.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <iomanip>

#include "runtime/embedded_sources.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

constexpr std::string_view kFormatLine = "tileattn cubin 1\n";
constexpr int kChecksumDigits = 16;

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

}  // namespace tileattn::runtime
