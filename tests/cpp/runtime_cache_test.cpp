#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "runtime/cache_files.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/shared_library.hpp"
#include "runtime_support.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;
using testing::FieldsAre;
using testing::Optional;
using testing::StartsWith;

const Cubin kPlanted{.image = {"image\0\n1", 8}, .log = "", .compiler = "planted"};

/// Stores a cubin that no compiler would give, so that a hit is plain to see.
fs::path plant_entry(const fs::path& folder) {
  const CacheKey key(small_kernel(), "sm_80");
  EXPECT_TRUE(write_trusted_file(folder, key.file_name, encode_entry(key, kPlanted)));
  return folder / key.file_name;
}

bool is_cached() { return find_cubin(small_kernel(), "sm_80").has_value(); }

Cubin get_cubin() { return cached_cubin(small_kernel(), "sm_80"); }

TEST(RuntimeCache, ChoosesItsFolder) {
  const ScopedVariable chosen("TILEATTN_CACHE_DIR", "/chosen");
  const ScopedVariable caches("XDG_CACHE_HOME", "/caches");
  const ScopedVariable home("HOME", "/home");
  EXPECT_EQ(cache_folder(), "/chosen");
  chosen.set("");
  EXPECT_EQ(cache_folder(), "/caches/tileattn");
  caches.set("relative");
  EXPECT_EQ(cache_folder(), "/home/.cache/tileattn");
  home.set(nullptr);
  EXPECT_EQ(cache_folder(), std::nullopt);
}

TEST(RuntimeCache, StoresOneFileInAPrivateFolder) {
  const TemporaryCache cache;
  EXPECT_FALSE(is_cached());
  const Cubin compiled = get_cubin();
  EXPECT_EQ(fs::status(cache.folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(count_files(cache.folder), 1);
  EXPECT_THAT(find_cubin(small_kernel(), "sm_80"),
              Optional(FieldsAre(compiled.image, compiled.log, compiled.compiler)));
}

TEST(RuntimeCache, HitsWithoutLoadingNvrtc) {
  in_fresh_process([] {
    const TemporaryCache cache;
    plant_entry(cache.folder);
    EXPECT_EQ(get_cubin().image, kPlanted.image);
    EXPECT_FALSE(SharedLibrary::is_loaded("libnvrtc.so.13"));
    EXPECT_FALSE(SharedLibrary::is_loaded("libnvrtc.so.12"));
  });
}

TEST(RuntimeCache, MissesForAnotherTextOrArchitecture) {
  const TemporaryCache cache;
  plant_entry(cache.folder);
  KernelSource edited = small_kernel();
  edited.text += ' ';
  EXPECT_FALSE(find_cubin(edited, "sm_80"));
  EXPECT_FALSE(find_cubin(small_kernel(), "sm_86"));
}

TEST(RuntimeCache, NoticesAnyTruncationChangedByteOrOtherKey) {
  const CacheKey key(small_kernel(), "sm_80");
  const std::string entry = encode_entry(key, kPlanted);
  ASSERT_TRUE(decode_entry(key, entry));
  EXPECT_FALSE(decode_entry(CacheKey(small_kernel(), "sm_86"), entry));
  for (std::size_t position = 0; position < entry.size(); ++position) {
    std::string changed = entry;
    changed[position] ^= 1;
    EXPECT_FALSE(decode_entry(key, changed)) << position;
    EXPECT_FALSE(decode_entry(key, entry.substr(0, position))) << position;
  }
}

TEST(RuntimeCache, ReplacesADamagedEntry) {
  const TemporaryCache cache;
  const fs::path entry = plant_entry(cache.folder);
  fs::resize_file(entry, fs::file_size(entry) / 2);
  const Cubin compiled = get_cubin();
  EXPECT_THAT(compiled.image, StartsWith("\177ELF"));
  EXPECT_THAT(read_trusted_file(cache.folder, entry.filename()),
              Optional(testing::HasSubstr(compiled.image)));
}

TEST(RuntimeCache, DoesNotWaitOnAPipe) {
  const TemporaryCache cache;
  const fs::path entry = plant_entry(cache.folder);
  fs::remove(entry);
  ASSERT_EQ(mkfifo(entry.c_str(), 0600), 0);
  EXPECT_FALSE(is_cached());
}

TEST(RuntimeCache, DistrustsWhatOthersCanWrite) {
  const TemporaryCache cache;
  for (const fs::path& path : {plant_entry(cache.folder), cache.folder}) {
    for (const fs::perms permission : {fs::perms::group_write, fs::perms::others_write}) {
      fs::permissions(path, permission, fs::perm_options::add);
      EXPECT_FALSE(is_cached()) << path;
      fs::permissions(path, permission, fs::perm_options::remove);
      EXPECT_TRUE(is_cached()) << path;
    }
  }
}

TEST(RuntimeCache, AReplacedEntryDoesNotInheritOpenPermissions) {
  const TemporaryCache cache;
  fs::permissions(plant_entry(cache.folder), fs::perms::all);
  plant_entry(cache.folder);
  EXPECT_TRUE(is_cached());
}

TEST(RuntimeCache, DistrustsWhatOthersOwn) {
  const TemporaryCache cache;
  for (const fs::path& path : {plant_entry(cache.folder), cache.folder}) {
    if (geteuid() != 0 || chown(path.c_str(), kAnotherUser, -1) != 0) GTEST_SKIP() << "needs root";
    EXPECT_FALSE(is_cached()) << path;
    ASSERT_EQ(chown(path.c_str(), 0, -1), 0);
  }
}

TEST(RuntimeCache, ReadsAFolderThatRootFilled) {
  const TemporaryCache cache;
  const fs::path entry = plant_entry(cache.folder);
  for (const fs::path& path :
       {cache.parent.path(), cache.folder.parent_path(), cache.folder, entry}) {
    fs::permissions(path, fs::perms{0755});
  }
  if (geteuid() != 0 || seteuid(kAnotherUser) != 0) GTEST_SKIP() << "needs root";
  const bool was_cached = is_cached();
  const bool could_write = write_trusted_file(cache.folder, "other", "bytes");
  ASSERT_EQ(seteuid(0), 0);
  EXPECT_TRUE(was_cached);
  EXPECT_FALSE(could_write);
}

TEST(RuntimeCache, WritesNothingInAnUntrustedFolder) {
  const TemporaryCache cache;
  fs::create_directories(cache.folder);
  fs::permissions(cache.folder, fs::perms::all);
  EXPECT_THAT(get_cubin().image, StartsWith("\177ELF"));
  EXPECT_EQ(count_files(cache.folder), 0);
}

TEST(RuntimeCache, WorksFromMemoryWithoutAUsableFolder) {
  const TemporaryCache cache;
  std::ofstream(cache.folder.parent_path()) << "a file where a folder should be";
  EXPECT_THAT(get_cubin().image, StartsWith("\177ELF"));
  EXPECT_TRUE(is_cached());
}

TEST(RuntimeCache, LeavesNoPartialFileWhenStoringFails) {
  const TemporaryCache cache;
  fs::create_directories(cache.folder / "taken");
  fs::permissions(cache.folder, fs::perms::owner_all);
  EXPECT_FALSE(write_trusted_file(cache.folder, "taken", "bytes"));
  EXPECT_EQ(count_files(cache.folder), 1);
}

}  // namespace
}  // namespace tileattn::runtime
