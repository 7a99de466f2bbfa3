#include "cuda/tools/known_gpus.hpp"

#include "expect_error.hpp"

namespace tileattn::cuda {
namespace {

TEST(KnownGpus, FindsEachByItsNameAndArchitecture) {
  ASSERT_EQ(known_gpus().size(), 7);
  for (const runtime::Gpu& gpu : known_gpus()) {
    EXPECT_EQ(&known_gpu(gpu.name), &gpu);
    EXPECT_EQ(&known_gpu(runtime::architecture_of(gpu.capability)), &gpu);
  }
}

TEST(KnownGpus, ForgivesSpelling) {
  for (const char* name : {"sm90", "SM_90A", "sm_90", "9.0", "90", " h100 ", "NVIDIA H100"}) {
    EXPECT_EQ(known_gpu(name).capability, 90) << name;
  }
  EXPECT_EQ(known_gpu("NVIDIA GeForce RTX 4090").capability, 89);
  EXPECT_EQ(known_gpu("rtx-5090").capability, 120);
  EXPECT_EQ(known_gpu("orin").capability, 87);
  EXPECT_EQ(known_gpu("10.0").name, "B200");
}

TEST(KnownGpus, LeavesAThreadBlockAllButTheReservedSharedMemory) {
  EXPECT_EQ(known_gpu("A100").shared_bytes_per_cta, 166912);
  EXPECT_EQ(known_gpu("sm_86").shared_bytes_per_cta, 101376);
  EXPECT_EQ(known_gpu("H100").shared_bytes_per_cta, 232448);
}

TEST(KnownGpus, ListsTheChoicesForAnUnknownName) {
  for (const char* name : {"", "sm_75", "sm_80a", "A10", "H1000"}) {
    EXPECT_THAT([&] { known_gpu(name); }, test::Refuses("sm_80 (A100), sm_86")) << name;
  }
}

}  // namespace
}  // namespace tileattn::cuda
