#include "cuda/offline/known_cards.hpp"

#include "expect_error.hpp"

namespace tileattn::cuda {
namespace {

TEST(KnownCards, FindsEachByItsNameAndArchitecture) {
  ASSERT_EQ(known_cards().size(), 7);
  for (const runtime::Card& card : known_cards()) {
    EXPECT_EQ(&known_card(card.name), &card);
    EXPECT_EQ(&known_card(runtime::architecture_of(card.capability)), &card);
  }
}

TEST(KnownCards, ForgivesSpelling) {
  for (const char* name : {"sm90", "SM_90A", "sm_90", "9.0", "90", " h100 ", "NVIDIA H100"}) {
    EXPECT_EQ(known_card(name).capability, 90) << name;
  }
  EXPECT_EQ(known_card("NVIDIA GeForce RTX 4090").capability, 89);
  EXPECT_EQ(known_card("rtx-5090").capability, 120);
  EXPECT_EQ(known_card("orin").capability, 87);
  EXPECT_EQ(known_card("10.0").name, "B200");
}

TEST(KnownCards, LeavesAThreadBlockAllButTheReservedSharedMemory) {
  EXPECT_EQ(known_card("A100").shared_bytes_per_cta, 166912);
  EXPECT_EQ(known_card("sm_86").shared_bytes_per_cta, 101376);
  EXPECT_EQ(known_card("H100").shared_bytes_per_cta, 232448);
}

TEST(KnownCards, ListsTheChoicesForAnUnknownName) {
  for (const char* name : {"", "sm_75", "sm_80a", "A10", "H1000"}) {
    EXPECT_THAT([&] { known_card(name); }, test::Refuses("sm_80 (A100), sm_86")) << name;
  }
}

}  // namespace
}  // namespace tileattn::cuda
