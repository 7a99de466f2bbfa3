#include "cuda/common/tuning_file.hpp"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <memory>
#include <system_error>

#include "util/environment.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kLargestTable = 1 << 20;

using File = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { std::fclose(file); })>;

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

/// Held until it is closed. The table cannot be its own lock, because it gets replaced.
File lock_beside(const fs::path& file) {
  File lock(std::fopen((file.string() + ".lock").c_str(), "ae"));
  if (!lock) cannot_write(file, errno);
  while (flock(fileno(lock.get()), LOCK_EX) != 0 && errno == EINTR) {
  }
  return lock;
}

TuningTable read_undamaged(const fs::path& file) {
  TuningTable table = read_tuning_table(file);
  if (!table.complaints().empty()) {
    refuse("the tuning table ", file.string(), " is left as it is, because of ",
           table.complaints().front(), ". Mend that line, or move the file away.");
  }
  return table;
}

void replace_contents(const fs::path& file, const std::string& text) {
  const fs::path partial = file.string() + ".partial";
  const File written(std::fopen(partial.c_str(), "we"));
  if (!written) cannot_write(file, errno);
  std::error_code ignored;
  if (const fs::file_status old = fs::status(file, ignored); fs::exists(old)) {
    fs::permissions(partial, old.permissions(), ignored);
  }
  if (std::fwrite(text.data(), 1, text.size(), written.get()) != text.size() ||
      std::fflush(written.get()) != 0 || fsync(fileno(written.get())) != 0 ||
      std::rename(partial.c_str(), file.c_str()) != 0) {
    const int error = errno;
    fs::remove(partial, ignored);
    cannot_write(file, error);
  }
}

}  // namespace

std::optional<fs::path> tuning_table_path() {
  using runtime::path_from_environment;
  if (auto chosen = path_from_environment("TILEATTN_TUNING_TABLE")) return chosen;
  const auto folder = runtime::user_folder("XDG_CONFIG_HOME", ".config");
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
  lock_beside(prepare_target(file));
}

void save_winner(const fs::path& file, const runtime::Gpu& gpu, const ProblemClass& problem,
                 const Config& config, std::string_view comment) {
  const fs::path target = prepare_target(file);
  const File lock = lock_beside(target);
  replace_contents(target, read_undamaged(target).text_with(gpu, problem, config, comment));
}

}  // namespace tileattn::cuda
