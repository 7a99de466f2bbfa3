// Finding the user's files, replacing them atomically, and decoding their text.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace tileattn {

/// The path in an environment variable. An empty variable counts as unset.
std::optional<std::filesystem::path> path_from_environment(const char* variable);

/// tileattn's folder within one of the XDG base folders; nothing if there is no home either.
std::optional<std::filesystem::path> user_folder(const char* xdg_variable,
                                                 const char* default_in_home);

/// Owns what open() returned, which may be -1.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int number() const { return number_; }

  /// The next `size` bytes, or nothing if they cannot all be read.
  [[nodiscard]] std::optional<std::string> read(std::size_t size) const;

 private:
  int number_;
};

/// Files are reached through its descriptor, so the folder that was checked is the one that is
/// used.
class Folder : public Descriptor {
 public:
  enum class Permissions {
    keep,               ///< the old file's, or the umask's if there was none
    only_owner_writes,  ///< whatever the old file and the umask allow
  };

  explicit Folder(const std::filesystem::path& path);

  /// Creates or replaces a file. Readers see the old one or the new one, never a part. It also
  /// removes the temporary files that killed writers left over an hour ago.
  [[nodiscard]] std::error_code write_atomically(const std::string& name, std::string_view bytes,
                                                 Permissions permissions) const;

 private:
  void remove_abandoned_files() const;

  std::filesystem::path path_;
};

struct DecodedLines {
  std::vector<std::string> lines;
  bool is_complete;  ///< if not, the line after the last one could not be decoded
};

/// The lines of a text file as UTF-8, whatever ends them. A byte-order mark selects UTF-16; any
/// other bytes are taken as they are.
DecodedLines decode_lines(std::string_view bytes);

}  // namespace tileattn
