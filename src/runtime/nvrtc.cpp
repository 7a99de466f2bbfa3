#include "runtime/nvrtc.hpp"

#include <array>
#include <system_error>
#include <vector>

#include "core/text.hpp"
#include "runtime/driver.hpp"
#include "runtime/environment.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::array kLibraryNames = {"libnvrtc.so.13", "libnvrtc.so.12"};

void add_folder(std::vector<fs::path>& candidates, const fs::path& folder) {
  for (const char* name : kLibraryNames) candidates.push_back(folder / name);
}

std::vector<fs::path> candidates_at(const fs::path& file_or_folder) {
  std::error_code ignored;
  if (!fs::is_directory(file_or_folder, ignored)) return {file_or_folder};
  std::vector<fs::path> candidates;
  add_folder(candidates, file_or_folder);
  candidates.push_back(file_or_folder / "libnvrtc.so");
  return candidates;
}

std::vector<fs::path> usual_candidates(std::span<const fs::path> site_packages) {
  std::vector<fs::path> candidates;
  for (const char* name : kLibraryNames) {
    if (SharedLibrary::is_loaded(name)) candidates.emplace_back(name);
  }
  for (const fs::path& site : site_packages) {
    candidates.push_back(site / "nvidia/cu13/lib/libnvrtc.so.13");
    candidates.push_back(site / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12");
  }
  if (const auto toolkit = path_from_environment("CUDA_HOME")) {
    add_folder(candidates, *toolkit / "lib64");
    add_folder(candidates, *toolkit / "lib");
  }
  candidates.insert(candidates.end(), kLibraryNames.begin(), kLibraryNames.end());
  add_folder(candidates, "/usr/local/cuda/lib64");
  return candidates;
}

/// NVRTC opens its builtins by bare name, which finds a copy outside the loader's path only if
/// that copy is already loaded.
void preload_builtins(const Nvrtc& nvrtc) {
  const Nvrtc::Version version = nvrtc.version();
  const std::string name = concat("libnvrtc-builtins.so.", version.major, '.', version.minor);
  const fs::path library = nvrtc.library.file();
  std::error_code ignored;
  for (const fs::path& neighbour : {library, fs::canonical(library, ignored)}) {
    if (const fs::path file = neighbour.parent_path() / name; fs::exists(file, ignored)) {
      const SharedLibrary builtins(file);
      return;
    }
  }
}

Nvrtc open_nvrtc(const fs::path& file, std::optional<int> driver_major) {
  const Nvrtc nvrtc{SharedLibrary(file)};
  const int major = nvrtc.version().major;
  if (major < kOldestCudaMajor) fail(file.string(), ": ", nvrtc.name(), " is too old for C++20");
  if (driver_major && major > *driver_major) {
    fail(file.string(), ": ", nvrtc.name(), " is too new for a CUDA ", *driver_major, " driver");
  }
  preload_builtins(nvrtc);
  return nvrtc;
}

}  // namespace

Nvrtc::Version Nvrtc::version() const {
  Version found;
  check(nvrtcVersion(&found.major, &found.minor), "report its version");
  return found;
}

std::string Nvrtc::name() const {
  const auto [major, minor] = version();
  return concat("NVRTC ", major, '.', minor);
}

void Nvrtc::check(nvrtcResult result, std::string_view action) const {
  if (result != NVRTC_SUCCESS) fail("NVRTC could not ", action, ": ", nvrtcGetErrorString(result));
}

Nvrtc load_nvrtc(std::span<const fs::path> site_packages, std::optional<int> driver_major) {
  const auto chosen = path_from_environment("TILEATTN_NVRTC");
  std::string tried;
  for (const fs::path& file : chosen ? candidates_at(*chosen) : usual_candidates(site_packages)) {
    try {
      return open_nvrtc(file, driver_major);
    } catch (const Error& error) {
      const std::string reason = concat("\n  ", error.what());
      if (tried.find(reason) == std::string::npos) tried += reason;
    }
  }
  if (chosen) {
    fail("TILEATTN_NVRTC does not name a usable NVRTC. Point it at libnvrtc.so or its folder, or ",
         "unset it. Tried:", tried);
  }
  fail("found no usable NVRTC, which compiles tileattn's GPU kernels. Run `pip install ",
       driver_major == 12 ? "nvidia-cuda-nvrtc-cu12" : "\"nvidia-cuda-nvrtc>=13,<14\"",
       "`, set CUDA_HOME to a CUDA toolkit, or set TILEATTN_NVRTC to libnvrtc.so. Tried:", tried);
}

}  // namespace tileattn::runtime
