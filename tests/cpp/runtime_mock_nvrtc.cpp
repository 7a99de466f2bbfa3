// An NVRTC that compiles nothing. A copy has the version that its path names, as in "/v12.4/". It
// knows the made-up sm_42 and, from 12.4 on, sm_43.
#include <dlfcn.h>
#include <nvrtc.h>

#include <string>
#include <utility>

namespace {

std::pair<int, int> own_version() {
  static const int anchor = 0;
  Dl_info info{};
  dladdr(&anchor, &info);
  const std::string path = info.dli_fname;
  std::size_t digits = 0;
  const std::string version = path.substr(path.rfind("/v") + 2);
  const int major = std::stoi(version, &digits);
  return {major, std::stoi(version.substr(digits + 1))};
}

bool knows_sm_43() { return own_version() >= std::pair(12, 4); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-named-parameter)

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = own_version().first;
  *minor = own_version().second;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = knows_sm_43() ? 2 : 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* capabilities) {
  capabilities[0] = 42;
  if (knows_sm_43()) capabilities[1] = 43;
  return NVRTC_SUCCESS;
}

constexpr nvrtcResult kRefused = NVRTC_ERROR_INTERNAL_ERROR;

const char* nvrtcGetErrorString(nvrtcResult) { return "mocked"; }
nvrtcResult nvrtcCreateProgram(nvrtcProgram*, const char*, const char*, int, const char* const*,
                               const char* const*) {
  return kRefused;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram*) { return kRefused; }
nvrtcResult nvrtcCompileProgram(nvrtcProgram, int, const char* const*) { return kRefused; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t*) { return kRefused; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char*) { return kRefused; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, size_t*) { return kRefused; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram, char*) { return kRefused; }

// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
