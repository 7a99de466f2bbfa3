#include "api/image.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "util/text.hpp"

namespace emulator {
namespace {

namespace fs = std::filesystem;
using tileattn::concat;

struct Header {
  std::size_t substitutes;
  std::size_t library_bytes;
};

std::string read_file(const fs::path& file) {
  return concat(std::ifstream(file, std::ios::binary).rdbuf());
}

void write_file(const fs::path& file, const std::string& text) {
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << text;
}

/// The kernel cache knows nothing of the substitutes, so each image says which it was built with.
std::size_t hash_of_substitutes() {
  static const std::size_t hash = [] {
    std::size_t sum = 0;
    for (const auto& entry : fs::recursive_directory_iterator(EMULATOR_SUBSTITUTE)) {
      if (entry.is_regular_file()) sum += std::hash<std::string>()(read_file(entry));
    }
    return sum;
  }();
  return hash;
}

fs::path own_library() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_image), &self);
  return fs::absolute(self.dli_fname);
}

std::string for_shell(const fs::path& path) {
  std::string quoted = "'";
  for (const char letter : path.string()) quoted += letter == '\'' ? "'\\''" : std::string{letter};
  return quoted + "'";
}

}  // namespace

Compilation compile_image(const std::string& source,
                          const std::map<std::string, std::string>& headers, int capability) {
  std::string name = fs::temp_directory_path() / "tileattn-emulator-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) return {std::nullopt, "could not create " + name};
  const fs::path folder = name;
  write_file(folder / "kernel.cu", source);
  for (const auto& [header, text] : headers) {
    if (!header.starts_with("device/ptx/")) write_file(folder / header, text);
  }

  const std::string command = concat(
      "cd ", for_shell(folder), " && ", for_shell(EMULATOR_COMPILER),
      " -std=c++20 -O1 -w -ffp-contract=off -fno-exceptions -nostdinc -fPIC -shared -nostdlib",
      " -D__forceinline__=inline -D__CUDA_ARCH__=", 10 * capability, " -I. -I",
      for_shell(EMULATOR_SUBSTITUTE), " -x c++ kernel.cu -x none ", for_shell(own_library()),
      " -lm -lc -o kernel.so >log 2>&1");
  Compilation result;
  if (std::system(command.c_str()) == 0) {  // NOLINT(bugprone-command-processor): paths are quoted
    const std::string library = read_file(folder / "kernel.so");
    const Header header{hash_of_substitutes(), library.size()};
    result.image = std::string(reinterpret_cast<const char*>(&header), sizeof header) + library;
  }
  result.log = read_file(folder / "log");
  fs::remove_all(folder);
  return result;
}

void* load_image(const void* image) {
  Header header{};
  std::memcpy(&header, image, sizeof header);
  if (header.substitutes != hash_of_substitutes()) return nullptr;

  // Left open: the loader tells libraries apart by name, and the name is this number.
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  const char* library = static_cast<const char*>(image) + sizeof header;
  if (std::cmp_not_equal(write(file, library, header.library_bytes), header.library_bytes)) {
    return nullptr;
  }
  return dlopen(concat("/proc/self/fd/", file).c_str(), RTLD_NOW);
}

}  // namespace emulator
