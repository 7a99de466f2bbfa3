// The few lines of source that turn a kernel's template into an entry point.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/shared/element.hpp"
#include "runtime/compiler.hpp"

namespace tileattn::cuda {

/// `type` is spelled as within tileattn::device. It needs device/kernels/`file`.cuh, and perhaps
/// one more header.
runtime::KernelSource instantiate(const std::string& symbol, std::string_view file,
                                  std::string_view type, std::string_view header = {});

constexpr std::string_view word_of(device::Element element) {
  return element == device::Element::fp16 ? "fp16" : "bf16";
}

void add_once(std::vector<runtime::KernelSource>& sources, runtime::KernelSource source);

}  // namespace tileattn::cuda
