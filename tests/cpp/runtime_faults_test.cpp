// The cubin cache under contention, and on a machine that fails.
#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <fstream>
#include <future>
#include <latch>
#include <vector>

#include "runtime/cache_files.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/nvrtc.hpp"
#include "runtime_support.hpp"
#include "util/threads.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;

constexpr int kRivals = 8;
constexpr rlim_t kPartOfAnEntry = 1000;

/// Runs `body` in a forked child, which exits with 0 if it met its expectations.
template <class Body>
pid_t start_child(const Body& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  constexpr unsigned kSecondsUntilDeemedHung = 300;
  alarm(kSecondsUntilDeemedHung);
  EXPECT_NO_THROW(body());
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

int wait_for(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

/// A write past the limit stores what fits; the next raises SIGXFSZ and fails.
void limit_file_size(rlim_t bytes, void (*on_excess)(int)) {
  std::signal(SIGXFSZ, on_excess);
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &limit), 0);
  limit.rlim_cur = std::min(bytes, limit.rlim_max);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

/// Counts the files that are created in a folder, however briefly they live.
class CreationCounter {
 public:
  explicit CreationCounter(const fs::path& folder) {
    EXPECT_GE(inotify_add_watch(events_, folder.c_str(), IN_CREATE), 0);
  }
  CreationCounter(const CreationCounter&) = delete;
  CreationCounter& operator=(const CreationCounter&) = delete;
  ~CreationCounter() { close(events_); }

  [[nodiscard]] int take_count() const {
    alignas(inotify_event) std::array<char, 4096> bytes{};
    const ssize_t size = read(events_, bytes.data(), bytes.size());
    int count = 0;
    for (ssize_t at = 0; at < size; ++count) {
      at += sizeof(inotify_event) + reinterpret_cast<const inotify_event*>(&bytes[at])->len;
    }
    return count;
  }

 private:
  int events_ = inotify_init1(IN_NONBLOCK);
};

/// Calls `body` with each number below kRivals, on as many threads that start together.
template <class Body>
void race_threads(const Body& body) {
  std::latch start(kRivals);
  std::array<std::future<void>, kRivals> threads;
  for (int rival = 0; rival < kRivals; ++rival) {
    threads[rival] = std::async(std::launch::async, [&, rival] {
      start.arrive_and_wait();
      body(rival);
    });
  }
  for (auto& thread : threads) thread.get();
}

class RuntimeFaults : public testing::Test {
 protected:
  struct Target {
    explicit Target(const char* name) : architecture(name), image(compile(source, name).image) {}

    [[nodiscard]] bool is_served() const {
      return cached_cubin(source, architecture).image == image;
    }

    [[nodiscard]] bool is_on_disk() const {
      const CacheKey key(source, architecture);
      const auto entry = read_trusted_file(cache_folder().value(), key.file_name);
      const auto cubin = decode_entry(key, entry.value_or(""));
      return cubin && cubin->image == image;
    }

    KernelSource source = small_kernel();
    const char* architecture;
    std::string image;
  };

  void create_folder(fs::perms permissions = fs::perms::owner_all) const {
    fs::create_directories(cache.folder);
    fs::permissions(cache.folder, permissions);
  }

  void kill_a_writer_midway() const {
    const pid_t writer = start_child([&] {
      limit_file_size(kPartOfAnEntry, [](int) { std::raise(SIGKILL); });
      cached_cubin(target.source, target.architecture);
    });
    ASSERT_TRUE(testing::KilledBySignal(SIGKILL)(wait_for(writer)));
  }

  TemporaryCache cache;
  Target target{"sm_80"};
};

TEST_F(RuntimeFaults, EightProcessesFillOneCache) {
  const std::array targets = {target, Target("sm_86"), Target("sm_89")};
  std::array<int, 2> gate{};
  ASSERT_EQ(pipe(gate.data()), 0);
  std::array<pid_t, kRivals> children{};
  for (int rival = 0; rival < kRivals; ++rival) {
    children[rival] = start_child([&] {
      close(gate[1]);
      char nothing = 0;
      ASSERT_EQ(read(gate[0], &nothing, 1), 0);  // ends when the last copy of gate[1] closes
      for (std::size_t step = 0; step < targets.size(); ++step) {
        EXPECT_TRUE(targets[(rival + step) % targets.size()].is_served());
      }
    });
  }
  for (const int end : gate) close(end);

  for (const pid_t child : children) EXPECT_EQ(wait_for(child), 0);
  for (const Target& each : targets) EXPECT_TRUE(each.is_on_disk());
  EXPECT_EQ(count_files(cache.folder), std::ssize(targets));
}

TEST_F(RuntimeFaults, ReadersNeverSeeHalfAWrite) {
  const auto version = [](int rival) { return std::string(100'000, 'a' + rival); };
  ASSERT_TRUE(write_trusted_file(cache.folder, "file", version(0)));
  race_threads([&](int rival) {
    for (int round = 0; round < 10; ++round) {
      EXPECT_TRUE(write_trusted_file(cache.folder, "file", version(rival)));
      const std::string seen = read_trusted_file(cache.folder, "file").value_or("a");
      EXPECT_TRUE(seen == version(seen[0] - 'a'));
    }
  });
}

TEST_F(RuntimeFaults, RepairsAnEmptyCorruptOrOverlongEntry) {
  ASSERT_TRUE(target.is_served());
  const fs::path file = fs::directory_iterator(cache.folder)->path();
  const std::string sound = read_trusted_file(cache.folder, file.filename()).value();
  std::string corrupt = sound;
  corrupt[sound.find(target.image) + target.image.size() / 2] ^= 1;
  for (const std::string& damaged :
       {std::string(), std::string(sound.size(), '\0'), corrupt, sound + sound}) {
    std::ofstream(file) << damaged;
    ASSERT_FALSE(target.is_on_disk());
    EXPECT_TRUE(target.is_served());
    EXPECT_TRUE(target.is_on_disk());
  }
}

TEST_F(RuntimeFaults, AReadOnlyFolderStillServesAndTheRestStaysInMemory) {
  const Target missing("sm_86");
  ASSERT_TRUE(target.is_served());
  for (const fs::path& path : {cache.parent.path(), cache.folder.parent_path(),
                               fs::directory_iterator(cache.folder)->path()}) {
    fs::permissions(path, fs::perms{0755});
  }
  fs::permissions(cache.folder, fs::perms{0555});

  const pid_t child = start_child([&] {
    const Nvrtc nvrtc = load_nvrtc({}, {}, "sm_86");  // another user may be unable to read it
    ASSERT_TRUE(geteuid() != 0 || seteuid(kAnotherUser) == 0);  // root may write anywhere
    ASSERT_EQ(creat((cache.folder / "probe").c_str(), 0600), -1);
    ASSERT_EQ(errno, EACCES);
    EXPECT_TRUE(find_cubin(target.source, target.architecture));
    EXPECT_TRUE(missing.is_served());
    EXPECT_TRUE(find_cubin(missing.source, missing.architecture));
  });
  EXPECT_EQ(wait_for(child), 0);
  EXPECT_EQ(count_files(cache.folder), 1);
  fs::permissions(cache.folder, fs::perms::owner_all);
}

TEST_F(RuntimeFaults, AFullFolderKeepsNoPartAndTheCubinStaysInMemory) {
  create_folder();
  const CreationCounter attempts(cache.folder);
  const pid_t child = start_child([&] {
    limit_file_size(kPartOfAnEntry, SIG_IGN);
    const bool served = target.is_served() && target.is_served();
    limit_file_size(RLIM_INFINITY, SIG_DFL);  // the test's output may go to a file
    EXPECT_TRUE(served);
  });
  EXPECT_EQ(wait_for(child), 0);
  EXPECT_EQ(attempts.take_count(), 1);
  EXPECT_EQ(count_files(cache.folder), 0);
}

TEST_F(RuntimeFaults, AKilledWriterHarmsNobody) {
  kill_a_writer_midway();
  ASSERT_EQ(count_files(cache.folder), 1);
  EXPECT_EQ(fs::directory_iterator(cache.folder)->file_size(), kPartOfAnEntry);
  EXPECT_TRUE(target.is_served());
  EXPECT_TRUE(target.is_on_disk());
}

TEST_F(RuntimeFaults, RemovesOnlyOldPartsOfKilledWriters) {
  const Target old_entry("sm_86");
  ASSERT_TRUE(old_entry.is_served());
  kill_a_writer_midway();
  for (const auto& file : fs::directory_iterator(cache.folder)) {
    fs::last_write_time(file, file.last_write_time() - std::chrono::hours(2));
  }
  kill_a_writer_midway();
  EXPECT_EQ(count_files(cache.folder), 2) << "the old entry and the young part";
  EXPECT_TRUE(target.is_served());
  EXPECT_EQ(count_files(cache.folder), 3);
  EXPECT_TRUE(old_entry.is_on_disk());
}

TEST_F(RuntimeFaults, ThreadsCompileEachMissingKernelOnce) {
  const std::array targets = {target, Target("sm_86")};
  create_folder();
  const CreationCounter compilations(cache.folder);
  race_threads([&](int rival) { EXPECT_TRUE(targets[rival % targets.size()].is_served()); });
  EXPECT_EQ(compilations.take_count(), std::ssize(targets));
}

TEST_F(RuntimeFaults, EveryThreadHearsOfAFailedCompilation) {
  const auto get_cubin = [] { cached_cubin({"broken", "int x = unknown_name;"}, "sm_80"); };
  race_threads([&](int) { EXPECT_THAT(get_cubin, ThrowsErrorWith("unknown_name")); });
}

TEST_F(RuntimeFaults, AForkedChildDoesNotWaitForItsParentsCompilation) {
  const KeyLock compiling(CacheKey(target.source, target.architecture).text);
  EXPECT_EQ(wait_for(start_child([&] { EXPECT_TRUE(target.is_served()); })), 0);
}

TEST_F(RuntimeFaults, TheFolderIsPrivateWhateverTheUmask) {
  const mode_t usual = umask(0);
  EXPECT_TRUE(target.is_served());
  umask(usual);
  for (const fs::path& folder : {cache.folder, cache.folder.parent_path()}) {
    EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  }
  EXPECT_TRUE(target.is_on_disk());
}

}  // namespace
}  // namespace tileattn::runtime
