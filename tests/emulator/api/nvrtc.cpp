// The part of NVRTC's interface that tileattn uses.
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <span>
#include <string_view>

#include "api/image.hpp"

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): nvrtc.h names it
  std::string source;
  std::map<std::string, std::string> headers;
  emulator::Compilation result;
};

constexpr std::array kCapabilities = {80, 86, 89, 90, 100, 120};

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = kCapabilities.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* capabilities) {
  std::ranges::copy(kCapabilities, capabilities);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "the host's compiler failed"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int count, const char* const* texts, const char* const* names) {
  *program = new _nvrtcProgram{source, {}, {}};
  for (int i = 0; i < count; ++i) (*program)->headers[names[i]] = texts[i];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* flags) {
  constexpr std::string_view kArchitecture = "-arch=sm_";
  int capability = 0;
  for (const std::string_view flag : std::span(flags, count)) {
    if (flag.starts_with(kArchitecture)) {
      std::from_chars(flag.data() + kArchitecture.size(), flag.data() + flag.size(), capability);
    }
  }
  program->result = emulator::compile_image(program->source, program->headers, capability);
  // The tuner asks what a kernel uses, and nothing can spill on the host.
  program->result.log += "Used 1 registers, 0 bytes spill stores\n";
  return program->result.image ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  *size = program->result.log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  std::memcpy(log, program->result.log.c_str(), program->result.log.size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = program->result.image->size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  program->result.image->copy(image, std::string::npos);
  return NVRTC_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
