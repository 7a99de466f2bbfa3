#include "runtime/compiler.hpp"

#include <algorithm>
#include <charconv>
#include <memory>
#include <mutex>
#include <utility>

#include "runtime/driver.hpp"
#include "runtime/nvrtc.hpp"
#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

class SearchFolders {
 public:
  void add(std::filesystem::path folder) {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(folders_, folder) == folders_.end()) {
      folders_.push_back(std::move(folder));
    }
  }

  std::vector<std::filesystem::path> list() {
    const std::scoped_lock lock(mutex_);
    return folders_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::filesystem::path> folders_;
};

SearchFolders& search_folders() {
  static SearchFolders folders;
  return folders;
}

Nvrtc nvrtc_for(std::string_view architecture) {
  // A virtual architecture such as "compute_80" would give PTX and no cubin.
  if (!architecture.starts_with("sm_")) {
    refuse("architecture must be like \"sm_80\" or \"sm_90a\", but got \"", architecture, '"');
  }
  return load_nvrtc(search_folders().list(), driver_major_version(), architecture);
}

/// Imported on demand, so that a compiler without them still serves.
struct PtxFunctions {
  const SharedLibrary& library;

  TILEATTN_IMPORT(nvrtcGetPTXSize);
  TILEATTN_IMPORT(nvrtcGetPTX);
};

/// One source, with the embedded sources as its headers.
class Program {
 public:
  Program(const Nvrtc& nvrtc, const KernelSource& source) : nvrtc_(nvrtc) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const EmbeddedSource& header : embedded_sources()) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    nvrtc_.check(
        nvrtc_.nvrtcCreateProgram(&handle_, source.text.c_str(), "kernel.cu",
                                  static_cast<int>(names.size()), texts.data(), names.data()),
        "create a program");
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { nvrtc_.nvrtcDestroyProgram(&handle_); }

  nvrtcResult compile(const std::vector<std::string>& flags) {
    std::vector<const char*> pointers(flags.size());
    std::ranges::transform(flags, pointers.begin(), [](auto& flag) { return flag.c_str(); });
    return nvrtc_.nvrtcCompileProgram(handle_, static_cast<int>(pointers.size()), pointers.data());
  }

  [[nodiscard]] std::string log() const {
    return without_nuls(fetch("its log", nvrtc_.nvrtcGetProgramLogSize, nvrtc_.nvrtcGetProgramLog));
  }

  [[nodiscard]] std::string cubin() const {
    return fetch("the cubin", nvrtc_.nvrtcGetCUBINSize, nvrtc_.nvrtcGetCUBIN);
  }

  [[nodiscard]] std::string ptx() const {
    const PtxFunctions functions{nvrtc_.library};
    return without_nuls(fetch("the PTX", functions.nvrtcGetPTXSize, functions.nvrtcGetPTX));
  }

 private:
  std::string fetch(std::string_view what, auto get_size, auto get_bytes) const {
    std::size_t size = 0;
    nvrtc_.check(get_size(handle_, &size), concat("measure ", what));
    std::string bytes(size, '\0');
    nvrtc_.check(get_bytes(handle_, bytes.data()), concat("return ", what));
    return bytes;
  }

  static std::string without_nuls(std::string text) {
    std::erase(text, '\0');
    return text;
  }

  const Nvrtc& nvrtc_;
  nvrtcProgram handle_ = nullptr;
};

std::unique_ptr<Program> compiled_program(const Nvrtc& nvrtc, const KernelSource& source,
                                          std::string_view architecture) {
  std::vector<std::string> flags = compiler_flags(architecture);
  // NVRTC's own cache would initialise CUDA, and a hit in it would skip ptxas and its report.
  if (nvrtc.version() >= Nvrtc::Version{12, 9}) flags.emplace_back("-no-cache");

  auto program = std::make_unique<Program>(nvrtc, source);
  if (const nvrtcResult result = program->compile(flags); result != NVRTC_SUCCESS) {
    fail(nvrtc.name(), " (", nvrtc.library.file().string(), ") could not compile ", source.name,
         " for ", architecture, ": ", nvrtc.nvrtcGetErrorString(result), '\n', program->log());
  }
  return program;
}

/// The largest number that stands just before `unit`, or 0. A function that was not inlined has a
/// report of its own.
int largest_count(std::string_view log, std::string_view unit) {
  int largest = 0;
  for (auto end = log.find(unit); end != std::string_view::npos; end = log.find(unit, end + 1)) {
    const std::size_t start = log.substr(0, end).find_last_not_of("0123456789") + 1;
    int count = 0;
    std::from_chars(log.data() + start, log.data() + end, count);
    largest = std::max(largest, count);
  }
  return largest;
}

/// ptxas reports a serialised wgmma pipeline or an ignored setmaxnreg as mere information, C75xx.
bool is_note(std::string_view line) {
  constexpr std::string_view kMarks[] = {": warning", "ptxas warning", "(C75", "Performance Loss"};
  return std::ranges::any_of(
      kMarks, [&](std::string_view mark) { return line.find(mark) != std::string_view::npos; });
}

}  // namespace

std::vector<std::string> compiler_flags(std::string_view architecture) {
  return {"-std=c++20", "-default-device", concat("-arch=", architecture), "--ptxas-options=-v"};
}

Cubin compile(const KernelSource& source, std::string_view architecture) {
  const Nvrtc nvrtc = nvrtc_for(architecture);
  const auto program = compiled_program(nvrtc, source, architecture);
  return {.image = program->cubin(), .log = program->log(), .compiler = nvrtc.name()};
}

std::string compile_to_ptx(const KernelSource& source, std::string_view architecture) {
  const Nvrtc nvrtc = nvrtc_for(architecture);
  return compiled_program(nvrtc, source, architecture)->ptx();
}

std::string describe_compiler(std::string_view architecture) {
  const Nvrtc nvrtc = nvrtc_for(architecture);
  return concat(nvrtc.name(), " (", nvrtc.library.file().lexically_normal().string(), ')');
}

void add_nvrtc_search_folder(std::filesystem::path site_packages) {
  search_folders().add(std::move(site_packages));
}

Resources resources_of(const Cubin& cubin) {
  Resources resources{
      .registers = largest_count(cubin.log, " registers"),
      .spill_store_bytes = largest_count(cubin.log, " bytes spill stores"),
      .spill_load_bytes = largest_count(cubin.log, " bytes spill loads"),
      .stack_bytes = std::max(largest_count(cubin.log, " bytes stack frame"),
                              largest_count(cubin.log, " bytes cumulative stack size")),
      .static_shared_bytes = largest_count(cubin.log, " bytes smem"),
      .notes = {},
  };
  if (resources.registers == 0) {
    fail("the log of ", cubin.compiler, " does not say what the kernel uses:\n", cubin.log);
  }
  for (const std::string_view line : split_at(cubin.log, '\n')) {
    if (is_note(line)) resources.notes.emplace_back(line);
  }
  return resources;
}

}  // namespace tileattn::runtime
