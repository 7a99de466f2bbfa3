// Compiling the embedded device code with NVRTC, and reading what the result uses.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tileattn::runtime {

/// A file of device code, which the build puts into the library as text.
struct EmbeddedSource {
  const char* name;  ///< as it is included: "device/..." or "tileattn/..."
  const char* text;
};

std::span<const EmbeddedSource> embedded_sources();

/// Changes whenever a name or a text does.
std::string_view embedded_sources_digest();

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

/// What a compiled kernel uses. All but the shared memory is per thread.
struct Resources {
  int registers = 0;
  int spill_store_bytes = 0;
  int spill_load_bytes = 0;
  int stack_bytes = 0;          ///< spilled registers, and arrays that could not stay in registers
  int static_shared_bytes = 0;  ///< comes on top of what a launch asks for
  std::vector<std::string> notes;  ///< the log's warnings and performance notes, a line each
};

/// Reads ptxas's report in the cubin's log. Throws if there is none.
Resources resources_of(const Cubin& cubin);

}  // namespace tileattn::runtime
