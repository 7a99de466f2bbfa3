// Building messages, and throwing them.
#pragma once

#include <locale>
#include <sstream>
#include <string>

#include "tileattn/error.hpp"

namespace tileattn {

/// Everything streamed into one string, the same in every locale.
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

}  // namespace tileattn
