#include <gtest/gtest.h>
#include <sched.h>

#include <string>
#include <thread>

#include "cpu/dispatch.hpp"
#include "tileattn/error.hpp"

namespace tileattn::cpu {
namespace {

template <class Choose>
std::string refusal(Choose choose) {
  try {
    choose();
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(CpuSettings, DefaultToTheFastestInstructionSet) {
  EXPECT_EQ(&choose_instruction_set(""), supported_instruction_sets().back());
  EXPECT_EQ(&choose_instruction_set("  "), supported_instruction_sets().back());
}

TEST(CpuSettings, FindAnInstructionSetByName) {
  for (const InstructionSet* set : supported_instruction_sets()) {
    EXPECT_EQ(&choose_instruction_set(set->name), set);
  }
  EXPECT_EQ(choose_instruction_set(" BaseLine\n").name, "baseline");
}

TEST(CpuSettings, RefuseAnUnknownOrForeignInstructionSet) {
  const std::string foreign = supported_instruction_sets().back()->name == "neon" ? "avx2" : "neon";
  for (const std::string& name : {std::string("sse9"), foreign}) {
    const std::string message = refusal([&] { choose_instruction_set(name); });
    EXPECT_TRUE(message.starts_with("TILEATTN_CPU_ISA is \"" + name +
                                    "\", but this machine runs only baseline"))
        << message;
  }
}

TEST(CpuSettings, PreferOurThreadCountToOpenMPs) {
  EXPECT_EQ(choose_thread_count(" 3 ", "5"), 3);
  EXPECT_EQ(choose_thread_count("", "5"), 5);
  EXPECT_EQ(choose_thread_count("", "7,2"), 7);
}

TEST(CpuSettings, RefuseOurBadThreadCountButIgnoreOpenMPs) {
  for (const std::string count : {"0", "-2", "two", "2.5", "1025", "99999999999999999999"}) {
    EXPECT_EQ(
        refusal([&] { choose_thread_count(count, ""); }),
        "TILEATTN_NUM_THREADS is \"" + count + "\", but must be a whole number from 1 to 1024");
    EXPECT_EQ(choose_thread_count("", count), choose_thread_count("", ""));
  }
}

#ifdef __linux__
TEST(CpuSettings, DefaultToTheCoresOfTheAffinityMask) {
  std::thread([] {
    cpu_set_t one_core{};
    CPU_SET(sched_getcpu(), &one_core);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one_core), &one_core), 0);
    EXPECT_EQ(choose_thread_count("", ""), 1);
  }).join();
}
#endif

}  // namespace
}  // namespace tileattn::cpu
