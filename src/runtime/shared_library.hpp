#pragma once

#include <filesystem>
#include <memory>

namespace tileattn::runtime {

/// A library opened with dlopen. It is closed with the last copy of this object, and is then
/// unloaded unless someone else has it open too.
class SharedLibrary {
 public:
  /// A bare file name is looked up on the loader's path. Throws the loader's reason on failure.
  explicit SharedLibrary(const std::filesystem::path& file);

  /// For a library that leaves threads and handlers behind, and so must never be unloaded.
  static SharedLibrary permanent(const std::filesystem::path& file);

  static bool is_loaded(const std::filesystem::path& file);

  /// Throws if the library lacks it.
  template <class Function>
  [[nodiscard]] Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

  /// The file that the loader chose.
  [[nodiscard]] std::filesystem::path file() const;

 private:
  SharedLibrary(const std::filesystem::path& file, int flags);

  [[nodiscard]] void* symbol(const char* name) const;

  std::shared_ptr<void> handle_;
};

}  // namespace tileattn::runtime

/// In a struct with a SharedLibrary called `library`: a member that points to the function `name`.
/// Macros in the name expand first, so where cuda.h renames a function to its "_v2" version, the
/// symbol and the signature still belong together.
#define TILEATTN_IMPORT(name) TILEATTN_IMPORT_EXPANDED(name)
#define TILEATTN_IMPORT_EXPANDED(name) \
  decltype(&::name) name = library.function<decltype(::name)>(#name)
