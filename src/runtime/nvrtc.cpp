#include "runtime/nvrtc.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <system_error>
#include <utility>
#include <vector>

#include "util/files.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::array kLibraryNames = {"libnvrtc.so.13", "libnvrtc.so.12"};

/// Older releases serialise the wgmma of the widest backward kernels.
constexpr Nvrtc::Version kRecent{12, 4};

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
  for (const char* variable : {"CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"}) {
    if (const auto root = path_from_environment(variable)) {
      add_folder(candidates, *root / "lib64");
      add_folder(candidates, *root / "lib");
    }
  }
  candidates.insert(candidates.end(), kLibraryNames.begin(), kLibraryNames.end());
  add_folder(candidates, "/usr/local/cuda/lib64");
  return candidates;
}

/// NVRTC opens its builtins by bare name, which finds a copy outside the loader's path only if
/// that copy is already loaded.
std::optional<SharedLibrary> builtins_of(const Nvrtc& nvrtc) {
  const Nvrtc::Version version = nvrtc.version();
  const std::string name = concat("libnvrtc-builtins.so.", version.major, '.', version.minor);
  const fs::path library = nvrtc.library.file();
  std::error_code ignored;
  for (const fs::path& neighbour : {library, fs::canonical(library, ignored)}) {
    if (const fs::path file = neighbour.parent_path() / name; fs::exists(file, ignored)) {
      return SharedLibrary(file);
    }
  }
  return std::nullopt;
}

bool knows(const Nvrtc& nvrtc, std::string_view architecture) {
  const std::string_view digits = architecture.substr(architecture.find('_') + 1);
  int capability = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), capability);

  int count = 0;
  nvrtc.check(nvrtc.nvrtcGetNumSupportedArchs(&count), "count its architectures");
  std::vector<int> known(count);
  nvrtc.check(nvrtc.nvrtcGetSupportedArchs(known.data()), "list its architectures");
  return std::ranges::count(known, capability) > 0;
}

Nvrtc open_nvrtc(const fs::path& file, std::optional<int> driver_major,
                 std::string_view architecture) {
  Nvrtc nvrtc{SharedLibrary(file)};
  const std::string found = concat(file.string(), ": ", nvrtc.name());
  if (nvrtc.version() < Nvrtc::kOldest) {
    fail(found, " is too old for the kernels, which need ", Nvrtc::kOldest.major, '.',
         Nvrtc::kOldest.minor);
  }
  if (driver_major && nvrtc.version().major > *driver_major) {
    fail(found, " is too new for a CUDA ", *driver_major, " driver");
  }
  if (!knows(nvrtc, architecture)) {
    fail(found, " does not know ", architecture, ", which needs a newer one");
  }
  nvrtc.builtins = builtins_of(nvrtc);
  return nvrtc;
}

}  // namespace

Nvrtc::Version Nvrtc::version() const {
  Version found{};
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

Nvrtc load_nvrtc(std::span<const fs::path> site_packages, std::optional<int> driver_major,
                 std::string_view architecture) {
  const auto chosen = path_from_environment("TILEATTN_NVRTC");
  std::optional<Nvrtc> newest;
  std::string tried;
  for (const fs::path& file : chosen ? candidates_at(*chosen) : usual_candidates(site_packages)) {
    try {
      Nvrtc nvrtc = open_nvrtc(file, driver_major, architecture);
      if (nvrtc.version() >= kRecent) return nvrtc;
      if (!newest || nvrtc.version() > newest->version()) newest = std::move(nvrtc);
    } catch (const Error& error) {
      const std::string reason = concat("\n  ", error.what());
      if (tried.find(reason) == std::string::npos) tried += reason;
    }
  }
  if (newest) return std::move(*newest);
  if (chosen) {
    fail("TILEATTN_NVRTC does not name a usable NVRTC. Point it at libnvrtc.so or its folder, or ",
         "unset it. Tried:", tried);
  }
  fail("found no usable NVRTC, which compiles tileattn's GPU kernels. Run `pip install ",
       driver_major == 12 ? "\"nvidia-cuda-nvrtc-cu12>=12.8\"" : "\"nvidia-cuda-nvrtc>=13,<14\"",
       "`, set CUDA_HOME to a CUDA toolkit, or set TILEATTN_NVRTC to libnvrtc.so. Tried:", tried);
}

}  // namespace tileattn::runtime
