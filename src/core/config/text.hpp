// Configs as text.
#pragma once

#include <string>
#include <string_view>

#include "tileattn/config.hpp"

namespace tileattn {

/// The short form, whether or not the config is valid.
std::string short_form(const AmpereConfig& config);
std::string short_form(const HopperConfig& config);

/// A C++ expression with this value.
std::string cpp_literal(const Config& config);

/// A family's name or a config's short form.
KernelChoice parse_kernel_choice(std::string_view text);

}  // namespace tileattn
