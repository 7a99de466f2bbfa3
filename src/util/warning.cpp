#include "util/warning.hpp"

#include <atomic>
#include <cstdio>

namespace tileattn {
namespace {

void print(const std::string& message) { std::fprintf(stderr, "tileattn: %s\n", message.c_str()); }

std::atomic current_handler = &print;

}  // namespace

void warn(const std::string& message) { current_handler.load()(message); }

void set_warning_handler(void (*handler)(const std::string&)) { current_handler = handler; }

}  // namespace tileattn
