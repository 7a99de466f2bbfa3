#include "cuda/common/tuning_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include "util/files.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kLargestTable = 1 << 20;

[[noreturn]] void cannot_write(const fs::path& file, int error) {
  fail("could not write the tuning table ", file.string(), ": ",
       std::generic_category().message(error),
       ". Set TILEATTN_TUNING_TABLE to a file in a folder that you can write to.");
}

/// The file itself, so that a link to it stays a link. Its folder exists afterwards.
fs::path prepare_target(fs::path file) {
  std::error_code error;
  for (int links = 0; links < 16 && fs::is_symlink(file, error); ++links) {
    file = file.parent_path() / fs::read_symlink(file);
  }
  file = fs::absolute(file);
  if (fs::create_directories(file.parent_path(), error); error) cannot_write(file, error.value());
  if (access(file.c_str(), W_OK) != 0 && errno != ENOENT) cannot_write(file, errno);
  return file;
}

/// Locks out other writers while it lives. The table cannot be its own lock, as it gets replaced.
class TableLock {
 public:
  explicit TableLock(const fs::path& table)
      : file_(open((table.string() + ".lock").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {
    if (!file_.is_open()) cannot_write(table, errno);
    while (flock(file_.number(), LOCK_EX) != 0 && errno == EINTR) {
    }
  }

 private:
  Descriptor file_;
};

TuningTable read_undamaged(const fs::path& file) {
  TuningTable table = read_tuning_table(file);
  if (!table.complaints().empty()) {
    refuse("the tuning table ", file.string(), " is left as it is, because of ",
           table.complaints().front(), ". Correct that line, or move the file away.");
  }
  return table;
}

}  // namespace

std::optional<fs::path> tuning_table_path() {
  if (auto chosen = path_from_environment("TILEATTN_TUNING_TABLE")) return chosen;
  const auto folder = user_folder("XDG_CONFIG_HOME", ".config");
  return folder ? std::optional(*folder / "tuning.txt") : std::nullopt;
}

TuningTable read_tuning_table(const fs::path& file) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(file, error);
  if (error == std::errc::no_such_file_or_directory || error == std::errc::not_a_directory) {
    return TuningTable();
  }
  if (error) fail("could not read the tuning table ", file.string(), ": ", error.message());
  if (size > kLargestTable) {
    refuse("the tuning table ", file.string(), " has ", size, " bytes; the limit is ",
           kLargestTable);
  }
  const std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    fail("could not read the tuning table ", file.string(), ": ",
         std::generic_category().message(errno));
  }
  return TuningTable(concat(stream.rdbuf()));
}

void require_savable(const fs::path& file) {
  read_undamaged(file);
  const TableLock lock(prepare_target(file));
}

void save_winner(const fs::path& file, const runtime::Gpu& gpu, const ProblemClass& problem,
                 const Config& config, std::string_view comment) {
  const fs::path target = prepare_target(file);
  const TableLock lock(target);
  const std::string text = read_undamaged(target).text_with(gpu, problem, config, comment);
  const Folder folder(target.parent_path());
  if (const auto error =
          folder.write_atomically(target.filename(), text, Folder::Permissions::keep)) {
    cannot_write(target, error.value());
  }
}

}  // namespace tileattn::cuda
