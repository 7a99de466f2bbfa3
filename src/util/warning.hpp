#pragma once

#include <string>

namespace tileattn {

/// Reports something that is wrong but does not stop the call. The handler may throw.
void warn(const std::string& message);

/// Until this is called, warnings go to stderr.
void set_warning_handler(void (*handler)(const std::string& message));

}  // namespace tileattn
