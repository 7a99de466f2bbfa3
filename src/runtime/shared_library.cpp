#include "runtime/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

#include "util/text.hpp"

// Null unless the program has LeakSanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::weak]] void __lsan_disable();
extern "C" [[gnu::weak]] void __lsan_enable();
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace tileattn::runtime {

SharedLibrary::SharedLibrary(const std::filesystem::path& file, int flags) {
  // NVRTC's own libstdc++ sets aside 71 KiB as it loads, and does not free that as it unloads.
  if (__lsan_disable != nullptr) __lsan_disable();
  void* const handle = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | flags);
  if (__lsan_enable != nullptr) __lsan_enable();
  if (handle == nullptr) fail(dlerror());
  handle_.reset(handle, dlclose);
}

SharedLibrary::SharedLibrary(const std::filesystem::path& file) : SharedLibrary(file, 0) {}

SharedLibrary SharedLibrary::permanent(const std::filesystem::path& file) {
  return {file, RTLD_NODELETE};
}

bool SharedLibrary::is_loaded(const std::filesystem::path& file) {
  void* const handle = dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr && dlclose(handle) == 0;
}

std::filesystem::path SharedLibrary::file() const {
  link_map* mapping = nullptr;
  if (dlinfo(handle_.get(), RTLD_DI_LINKMAP, static_cast<void*>(&mapping)) != 0) fail(dlerror());
  return mapping->l_name;
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_.get(), name);
  if (address == nullptr) fail(file().string(), ": it has no function ", name);
  return address;
}

}  // namespace tileattn::runtime
