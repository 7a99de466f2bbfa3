#include "cuda/kernel_source.hpp"

#include <algorithm>
#include <utility>

#include "util/text.hpp"

namespace tileattn::cuda {

runtime::KernelSource instantiate(const std::string& symbol, std::string_view file,
                                  std::string_view type, std::string_view header) {
  const std::string path = file.starts_with("ampere_")   ? concat("sm80/", file.substr(7))
                           : file.starts_with("hopper_") ? concat("sm90/", file.substr(7))
                           : file == "decode"            ? "decode/split_kv"
                           : file == "combine_pieces"    ? "decode/combine"
                                                         : concat("common/", file);
  return {symbol, concat("#include \"device/kernels/", path, ".cuh\"\n",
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
