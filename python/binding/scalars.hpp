// C++ numbers from what users pass for them. A tensor is refused even if it has one element,
// because reading it would wait for its device.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "binding.hpp"
#include "tileattn/attention.hpp"

namespace tileattn::python {

/// Any real number but a bool. None gives nothing.
std::optional<double> to_real(std::string_view name, nb::handle value);

/// Any integer but a bool. None gives nothing. A refusal says that `name` must be `accepted`.
std::optional<std::int64_t> to_integer(std::string_view name, nb::handle value,
                                       std::string_view accepted = "an integer or None");

/// None, or a tuple or list of two sides.
Window to_window(nb::handle window);

inline void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tileattn::python
