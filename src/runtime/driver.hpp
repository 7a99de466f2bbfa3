// The CUDA driver, loaded on first use.
#pragma once

#include <cuda.h>

#include <optional>
#include <string>

#include "runtime/shared_library.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {

/// The functions that loading and launching a kernel need. Others come from imported().
struct Driver {
  SharedLibrary library;

  TILEATTN_IMPORT(cuDriverGetVersion);
  TILEATTN_IMPORT(cuInit);
  TILEATTN_IMPORT(cuGetErrorName);
  TILEATTN_IMPORT(cuGetErrorString);

  TILEATTN_IMPORT(cuDeviceGetCount);
  TILEATTN_IMPORT(cuDeviceGet);
  TILEATTN_IMPORT(cuDeviceGetName);
  TILEATTN_IMPORT(cuDeviceGetAttribute);

  TILEATTN_IMPORT(cuDevicePrimaryCtxRetain);
  TILEATTN_IMPORT(cuCtxGetCurrent);
  TILEATTN_IMPORT(cuCtxSetCurrent);
  TILEATTN_IMPORT(cuCtxGetId);
  TILEATTN_IMPORT(cuCtxGetDevice);
  TILEATTN_IMPORT(cuStreamGetCtx);
  TILEATTN_IMPORT(cuThreadExchangeStreamCaptureMode);

  TILEATTN_IMPORT(cuLibraryLoadData);
  TILEATTN_IMPORT(cuLibraryUnload);
  TILEATTN_IMPORT(cuLibraryGetKernel);
  TILEATTN_IMPORT(cuKernelGetFunction);
  TILEATTN_IMPORT(cuKernelSetAttribute);
  TILEATTN_IMPORT(cuOccupancyMaxActiveClusters);
  TILEATTN_IMPORT(cuLaunchKernelEx);
  TILEATTN_IMPORT(cuMemsetD32Async);

  /// Such as 12040, for CUDA 12.4.
  [[nodiscard]] int version() const;

  /// Such as "CUDA_ERROR_OUT_OF_MEMORY (out of memory)".
  [[nodiscard]] std::string describe(CUresult result) const;

  /// `action` completes the sentence "could not ...".
  template <class... Parts>
  void check(CUresult result, const Parts&... action) const {
    if (result != CUDA_SUCCESS) [[unlikely]] {
      fail("the CUDA driver could not ", action..., ": ", describe(result));
    }
  }
};

/// The initialised driver. Cheap once it has succeeded; until then every call tries anew, and
/// throws saying what to do.
const Driver& driver();

/// Further functions of the driver, looked up on first use. `Functions` is a struct of a
/// `const SharedLibrary& library` and TILEATTN_IMPORTs.
template <class Functions>
const Functions& imported() {
  static const Functions functions{driver().library};
  return functions;
}

/// The newest major version of CUDA that the driver runs, if there is a driver. It does not
/// initialise CUDA, so the process stays free to fork.
std::optional<int> driver_major_version();

}  // namespace tileattn::runtime
