#pragma once

#include <string_view>

#include "core/config/words.hpp"
#include "tileattn/config.hpp"

namespace tileattn {

/// Reads the short form, a kernel's name, a demangled or written C++ literal, or Python's repr.
/// `openings` says what the caller accepts, for the message about a text that is none of these.
Config read_config(const ConfigText& text, std::string_view openings);

}  // namespace tileattn
