// Building and reporting messages, and reading what people type. Nothing depends on the locale.
#pragma once

#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "tileattn/error.hpp"

namespace tileattn {

/// Everything streamed into one string.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw Error(Error::Kind::value, concat(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse_type(const Parts&... parts) {
  throw Error(Error::Kind::type, concat(parts...));
}

/// For faults of the machine rather than of the input.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(Error::Kind::runtime, concat(parts...));
}

/// Reports something that is wrong but does not stop the call. The handler may throw.
void warn(const std::string& message);

/// Until this is called, warnings go to stderr.
void set_warning_handler(void (*handler)(const std::string& message));

std::string lower_case(std::string_view text);

/// In lower case, and without spaces, punctuation or anything else outside ASCII.
std::string letters_and_digits(std::string_view text);

std::string_view trimmed(std::string_view text);

/// One part more than there are separators.
std::vector<std::string_view> split_at(std::string_view text, char separator);

/// Nothing unless the whole text is one number that fits.
std::optional<int> parse_int(std::string_view text);

}  // namespace tileattn
