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

/// The functions that compiling a cubin needs.
struct Nvrtc {
  struct Version {
    int major = 0;
    int minor = 0;
    friend auto operator<=>(Version, Version) = default;
  };

  SharedLibrary library;

  TILEATTN_IMPORT(nvrtcVersion);
  TILEATTN_IMPORT(nvrtcGetErrorString);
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

/// Loads what TILEATTN_NVRTC names, and nothing else if it is set. Otherwise takes the first usable
/// of: a copy already loaded, pip's copies, CUDA_HOME's, the loader's, /usr/local/cuda's.
/// One whose cubins the driver could not load is not usable. Throws, listing what it tried.
Nvrtc load_nvrtc(std::span<const std::filesystem::path> site_packages,
                 std::optional<int> driver_major);

}  // namespace tileattn::runtime
