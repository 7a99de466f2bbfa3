// The parts of the extension module tileattn._core.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string_view>

#include "tileattn/config.hpp"

namespace tileattn::python {

namespace nb = nanobind;

void bind_attention(nb::module_& module);
void bind_config(nb::module_& module);
void bind_function(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_options(nb::module_& module);
void bind_timing(nb::module_& module);
void bind_tune(nb::module_& module);
void bind_view(nb::module_& module);
void bind_xla(nb::module_& module);

inline void* to_pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

/// A message may quote a path, a variable or a file that is not UTF-8.
nb::object to_text(std::string_view message);

/// "fp16" or "bf16" in any spelling, or a framework's dtype.
DType to_dtype(nb::handle dtype);

/// The meaning of a `config=` argument. Needs the GIL.
KernelChoice to_kernel_choice(nb::handle config);

}  // namespace tileattn::python
