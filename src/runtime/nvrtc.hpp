// Finding and loading NVRTC, NVIDIA's run-time compiler.
#pragma once

#include <nvrtc.h>

#include <compare>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "runtime/shared_library.hpp"

namespace tileattn::runtime {

/// The functions that compiling a cubin needs. Hold one only while compiling: whoever asks the
/// loader for NVRTC gets a copy that is loaded already, so CuPy would get ours in place of its own.
struct Nvrtc {
  struct Version {
    int major;
    int minor;
    friend auto operator<=>(Version, Version) = default;
  };

  /// The first release that compiles the kernels.
  static constexpr Version kOldest{12, 1};

  SharedLibrary library;
  std::optional<SharedLibrary> builtins = std::nullopt;

  TILEATTN_IMPORT(nvrtcVersion);
  TILEATTN_IMPORT(nvrtcGetErrorString);
  TILEATTN_IMPORT(nvrtcGetNumSupportedArchs);
  TILEATTN_IMPORT(nvrtcGetSupportedArchs);
  TILEATTN_IMPORT(nvrtcCreateProgram);
  TILEATTN_IMPORT(nvrtcDestroyProgram);
  TILEATTN_IMPORT(nvrtcCompileProgram);
  TILEATTN_IMPORT(nvrtcGetProgramLogSize);
  TILEATTN_IMPORT(nvrtcGetProgramLog);
  TILEATTN_IMPORT(nvrtcGetCUBINSize);
  TILEATTN_IMPORT(nvrtcGetCUBIN);

  [[nodiscard]] Version version() const;

  /// Such as "NVRTC 13.0".
  [[nodiscard]] std::string name() const;

  /// `action` completes the sentence "could not ...".
  void check(nvrtcResult result, std::string_view action) const;
};

/// Loads what TILEATTN_NVRTC names, and nothing else if it is set. Otherwise looks at a copy
/// already loaded, pip's copies, conda's, a named toolkit's, the loader's and /usr/local/cuda's. It
/// takes the first usable one that is recent, or else the newest. A usable one knows the
/// architecture, such as "sm_90a", and makes cubins that the driver can load. Throws, listing what
/// it tried.
Nvrtc load_nvrtc(std::span<const std::filesystem::path> site_packages,
                 std::optional<int> driver_major, std::string_view architecture);

}  // namespace tileattn::runtime
