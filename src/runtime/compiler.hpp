#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tileattn::runtime {

/// A translation unit that defines one `extern "C"` kernel. It may include the embedded headers,
/// as "device/..." and "tileattn/...".
struct KernelSource {
  std::string name;
  std::string text;
};

struct Cubin {
  std::string image;
  std::string log;       ///< includes ptxas's report of registers and spills
  std::string compiler;  ///< such as "NVRTC 13.0"
};

/// Every flag that shapes a cubin.
std::vector<std::string> compiler_flags(std::string_view architecture);

/// Compiles with NVRTC. Needs no GPU and no driver, and may run on many threads at once.
Cubin compile(const KernelSource& source, std::string_view architecture);

/// The PTX that `compile` makes its cubin from. For reading only: it is never loaded.
std::string compile_to_ptx(const KernelSource& source, std::string_view architecture);

/// The name and file of the compiler that the architecture gets. Throws if there is none.
std::string describe_compiler(std::string_view architecture);

/// Names a folder where pip may have put NVIDIA's packages. It is read only when NVRTC is needed.
void add_nvrtc_search_folder(std::filesystem::path site_packages);

}  // namespace tileattn::runtime
