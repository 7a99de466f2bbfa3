#include "cuda/kernel_source.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"

namespace tileattn::cuda {

runtime::KernelSource instantiate(const std::string& symbol, std::string_view file,
                                  std::string_view type, std::string_view header) {
  return {symbol, concat("#include \"device/kernels/", file, ".cuh\"\n",
                         header.empty() ? "" : concat("#include \"", header, "\"\n"),
                         "using namespace tileattn::device;\n", "using Kernel = ", type, ";\n",
                         "TILEATTN_KERNEL(", symbol, ", Kernel)\n")};
}

void add_once(std::vector<runtime::KernelSource>& sources, runtime::KernelSource source) {
  if (std::ranges::count(sources, source.name, &runtime::KernelSource::name) == 0) {
    sources.push_back(std::move(source));
  }
}

}  // namespace tileattn::cuda
