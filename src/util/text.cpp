#include "util/text.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdio>

namespace tileattn {
namespace {

void print(const std::string& message) { std::fprintf(stderr, "tileattn: %s\n", message.c_str()); }

std::atomic warning_handler = &print;

}  // namespace

void warn(const std::string& message) { warning_handler.load()(message); }

void set_warning_handler(void (*handler)(const std::string&)) { warning_handler = handler; }

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::string letters_and_digits(std::string_view text) {
  std::string kept = lower_case(text);
  std::erase_if(kept, [](char c) { return (c < 'a' || c > 'z') && (c < '0' || c > '9'); });
  return kept;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

std::vector<std::string_view> split_at(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

std::optional<int> parse_int(std::string_view text) {
  const char* const first = text.data();
  const char* const last = first + text.size();
  int value = 0;
  const auto [stop, error] = std::from_chars(first, last, value);
  if (error != std::errc() || stop != last) return std::nullopt;
  return value;
}

}  // namespace tileattn
