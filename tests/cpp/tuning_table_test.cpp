#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <regex>

#include "cuda/common/tuning_file.hpp"
#include "cuda/tools/known_gpus.hpp"
#include "expect_error.hpp"
#include "runtime_support.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Version 1 as it was first written. Every later release must read this text whole.
const std::string kVersionOne =
    "# tileattn tuning table: card | mask | lengths | config\n"
    "version 1\n"
    "H100 | causal | long | (BF16, 128, 128, 32, 4): async+eager+swizzled+load_2_2_2_tiles  # 1.0\n"
    "sm_90a | none | short | (FP16, 64, 64, 128, 4): async+load_0_0_0_tiles+opt_softmax\n";

const ProblemClass kCausalLong{DType::bf16, 128, true, LengthClass::lengthy};
const ProblemClass kShort{DType::fp16, 64, false, LengthClass::brief};
const Config kWinner = AmpereConfig{.dtype = DType::bf16, .B_c = 128};

void expect_both_entries(const TuningTable& table) {
  ASSERT_THAT(table.complaints(), IsEmpty());
  ASSERT_EQ(table.entries().size(), 2);
  EXPECT_EQ(table.find(kCausalLong, known_gpu("H100"))->config.str(),
            "(BF16, 128, 128, 32, 4): async+eager+swizzled+load_2_2_2_tiles");
  EXPECT_EQ(table.find(kShort, known_gpu("H100"))->config.str(),
            "(FP16, 64, 64, 128, 4): async+load_0_0_0_tiles+opt_softmax");
}

std::string replaced(const std::string& pattern, const std::string& by) {
  return std::regex_replace(kVersionOne, std::regex(pattern), by);
}

std::string as_utf16(const std::string& ascii, bool big_endian) {
  std::string bytes = big_endian ? "\xfe\xff" : "\xff\xfe";
  for (const char letter : ascii) {
    bytes += big_endian ? std::string{0, letter} : std::string{letter, 0};
  }
  return bytes;
}

TEST(TuningTable, ReadsVersionOne) { expect_both_entries(TuningTable(kVersionOne)); }

TEST(TuningTable, ReadsWhatEditorsAndPeopleMakeOfIt) {
  for (const std::string& text :
       {replaced("\n", "\r\n"), replaced("\n", "\r"), replaced("\n$", ""),
        replaced("\n", " \n\t\n"), "\xef\xbb\xbf" + kVersionOne,
        as_utf16(replaced("\n", "\r\n"), false), as_utf16(kVersionOne, true),
        replaced(" \\| ", "|"), replaced(" ", "\t"), replaced(" ", "\u00a0"),
        replaced("causal \\| long", "Causal | LONG"), replaced("version 1", "Version: 1"),
        replaced("version 1\n", ""), replaced("\n", "\n\u00a0\n"), replaced("# 1.0", "# caf\xe9"),
        kVersionOne + "\x1a"}) {
    SCOPED_TRACE(text);
    expect_both_entries(TuningTable(text));
  }
}

TEST(TuningTable, IsKeyedByGpuAndClass) {
  const TuningTable table(kVersionOne);
  runtime::Gpu other = known_gpu("H100");
  other.name = "H200";
  EXPECT_EQ(table.find(kCausalLong, other), nullptr);
  EXPECT_NE(table.find(kShort, other), nullptr);
  EXPECT_EQ(table.find(kShort, known_gpu("A100")), nullptr);
  EXPECT_EQ(table.find({DType::bf16, 128, false, LengthClass::lengthy}, known_gpu("H100")),
            nullptr);
}

TEST(TuningTable, NamesEachBadLineAndKeepsTheOthers) {
  const TuningTable table(kVersionOne +
                          "H100 | causal | long\n"
                          "H100 | maybe | long | (FP16, 64, 64, 64, 4)\n"
                          "H100 | none | long | (FP16, 64, 64, 64, 8)\n");
  EXPECT_EQ(table.entries().size(), 2);
  EXPECT_THAT(table.complaints(),
              ElementsAre(HasSubstr("line 5: expected the 4 columns"),
                          HasSubstr("line 6: the mask is 'maybe'"),
                          testing::ContainsRegex("line 7: .*at least 16 rows")));
}

TEST(TuningTable, NamesTheLineWhereItsUtf16Breaks) {
  const std::string lone_surrogate = "\xd8\x3d";
  const TuningTable table(
      as_utf16(kVersionOne + "H100 | none | long | (FP16, 64, 64, 64, 4)", true) + lone_surrogate);
  EXPECT_EQ(table.entries().size(), 2);
  EXPECT_THAT(table.complaints(), ElementsAre(HasSubstr("line 5: cannot decode the UTF-16")));
}

TEST(TuningTable, OfALaterVersionIsNotGuessedAt) {
  const TuningTable table(replaced("version 1", "version 2"));
  EXPECT_THAT(table.entries(), IsEmpty());
  EXPECT_THAT(table.complaints(), ElementsAre(HasSubstr("line 2: the table has version 2")));
}

TEST(TuningTable, SurvivesRandomDamage) {
  std::mt19937 random(5);
  int noticed = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string text = kVersionOne;
    text[random() % text.size()] = static_cast<char>(random());
    const TuningTable table(text.substr(0, text.size() - random() % 2 * (random() % 40)));
    EXPECT_LE(table.entries().size(), 2);
    noticed += table.complaints().empty() ? 0 : 1;
  }
  EXPECT_GT(noticed, 200);
}

class TuningFile : public testing::Test {
 protected:
  void write(const std::string& text) const { std::ofstream(file) << text; }
  [[nodiscard]] std::string text() const { return concat(std::ifstream(file).rdbuf()); }

  static void save(const fs::path& to, const runtime::Gpu& gpu = known_gpu("H100")) {
    save_winner(to, gpu, kCausalLong, kWinner, "fast");
  }

  runtime::TemporaryFolder folder;
  fs::path file = folder.path() / "tuning.txt";
};

TEST_F(TuningFile, IsCreatedWithItsVersion) {
  file = folder.path() / "new/folder/tuning.txt";
  save(file);
  EXPECT_EQ(text(),
            "# tileattn tuning table: card | mask | lengths | config\nversion 1\n"
            "H100 | causal | long | " +
                kWinner.str() + "  # fast\n");
}

TEST_F(TuningFile, AWinnerReplacesOnlyItsOwnLine) {
  write(as_utf16(kVersionOne + "# mine\r\n", false));
  save(file);
  const std::string line = "H100 | causal | long | " + kWinner.str() + "  # fast";
  EXPECT_EQ(text(), replaced("H100 .*", line) + "# mine\n");
}

TEST_F(TuningFile, OfRelease010OpensWholeAndSurvivesASave) {
  const runtime::Gpu gpu{.name = "NVIDIA H100 80GB HBM3", .capability = 90};
  const auto expect_whole = [&](std::size_t entries) {
    const TuningTable table = read_tuning_table(file);
    EXPECT_THAT(table.complaints(), IsEmpty());
    EXPECT_EQ(table.entries().size(), entries);
    const auto* entry = table.find({DType::bf16, 128, false, LengthClass::medium}, gpu);
    ASSERT_NE(entry, nullptr);
    EXPECT_EQ(entry->config, Config(HopperConfig{.dtype = DType::bf16, .q_in_registers = true}));
  };
  const std::string stored =
      concat(std::ifstream(TILEATTN_TEST_DATA "/0.1.0/tuning-table.txt").rdbuf());
  write(stored);
  expect_whole(1);
  save(file, gpu);
  expect_whole(2);
  EXPECT_THAT(text(), testing::StartsWith(stored));
}

TEST_F(TuningFile, KeepsCommentsInAnyScript) {
  write(as_utf16(kVersionOne + "# ", false) + std::string("\xe9\x00\x3d\xd8\x80\xde", 6));
  save(file);
  EXPECT_THAT(text(), testing::EndsWith("# \u00e9\U0001f680\n"));
}

TEST_F(TuningFile, ADamagedOneIsNeverOverwritten) {
  for (const std::string& damaged : {kVersionOne + "H100 | caus", replaced("n 1", "n 9"),
                                     as_utf16(kVersionOne, true) + 'x', std::string(100, '\0')}) {
    write(damaged);
    EXPECT_THAT([&] { require_savable(file); }, test::Refuses("is left as it is, because of line"));
    EXPECT_THAT([&] { save(file); }, test::Refuses("is left as it is"));
    EXPECT_EQ(text(), damaged);
  }
}

TEST_F(TuningFile, AHugeOneIsRefusedUnread) {
  write("");
  fs::resize_file(file, std::uintmax_t{1} << 36);
  EXPECT_THAT([&] { read_tuning_table(file); }, test::Refuses("the limit is"));
}

TEST_F(TuningFile, KeepsItsLinkAndItsPermissions) {
  write(kVersionOne);
  fs::permissions(file, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("tuning.txt", folder.path() / "link");
  save(folder.path() / "link");
  EXPECT_THAT(text(), HasSubstr("# fast"));
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(TuningFile, ProcessesThatSaveAtOnceLoseNothing) {
  constexpr int kProcesses = 8;
  constexpr int kSaves = 5;
  for (int process = 0; process < kProcesses; ++process) {
    if (fork() != 0) continue;
    for (int i = 0; i < kSaves; ++i) save(file, {.name = concat("GPU ", process, " no ", i)});
    _exit(0);
  }
  while (wait(nullptr) > 0) {
  }
  EXPECT_EQ(read_tuning_table(file).entries().size(), kProcesses * kSaves);
}

}  // namespace
}  // namespace tileattn::cuda
