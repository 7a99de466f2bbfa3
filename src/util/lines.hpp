#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tileattn {

/// The lines of a text file as any editor may save it: UTF-8 or, with a byte-order mark, UTF-16,
/// and with any kind of line end. They come back as UTF-8.
std::vector<std::string> split_lines(std::string_view bytes);

}  // namespace tileattn
