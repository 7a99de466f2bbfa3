// Comparing names as people type them, the same in every locale.
#pragma once

#include <string>
#include <string_view>

namespace tileattn {

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

/// Without case, spaces or punctuation, whatever their encoding.
inline std::string letters_and_digits(std::string_view text) {
  std::string kept = lower_case(text);
  std::erase_if(kept, [](char c) { return (c < 'a' || c > 'z') && (c < '0' || c > '9'); });
  return kept;
}

}  // namespace tileattn
