// Cards, contexts and launches, against the mock driver.
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/cache_entry.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/driver.hpp"
#include "runtime/kernel.hpp"
#include "runtime/trusted_folder.hpp"
#include "runtime_mock_driver.hpp"
#include "runtime_support.hpp"

namespace tileattn::runtime {
namespace {

using testing::FieldsAre;
using testing::Optional;

template <class Body>
void with_mock_driver(const Body& body) {
  in_fresh_process([&] {
    const ScopedVariable mock("TILEATTN_DRIVER", TILEATTN_MOCK_DRIVER);
    const TemporaryCache cache;
    body();
  });
}

void use_first_card() { card(0); }

MockLaunch launch(const Kernel& kernel, unsigned ctas = 1, void* stream = nullptr,
                  LaunchOptions options = {}) {
  MockLaunch record;
  MockLaunch* const parameter = &record;
  kernel.launch(ctas, static_cast<const void*>(&parameter), stream, options);
  return record;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  return context;
}

TEST(RuntimeDriver, SaysHowToGetAMissingDriver) {
  const ScopedVariable unset("TILEATTN_DRIVER", nullptr);
  if (driver_major_version()) GTEST_SKIP() << "this machine has a driver";
  in_fresh_process([] {
    EXPECT_EQ(card_count(), 0);
    EXPECT_THAT(use_first_card, ThrowsErrorWith("libcuda.so.1", "Install it", "TILEATTN_DRIVER"));
  });
}

TEST(RuntimeDriver, ReportsABadOverrideAndTriesAgain) {
  in_fresh_process([] {
    const ScopedVariable chosen("TILEATTN_DRIVER", "/missing/libcuda.so");
    EXPECT_EQ(card_count(), 0);
    EXPECT_THAT(use_first_card, ThrowsErrorWith("TILEATTN_DRIVER", "/missing/libcuda.so"));
    chosen.set("libc.so.6");
    EXPECT_THAT(use_first_card, ThrowsErrorWith("TILEATTN_DRIVER", "no function cu"));
    chosen.set(TILEATTN_MOCK_DRIVER);
    EXPECT_EQ(card_count(), 3);
  });
}

TEST(RuntimeDriver, RefusesAnOldDriver) {
  with_mock_driver([] {
    const ScopedVariable version("MOCK_CUDA_VERSION", "11080");
    EXPECT_THAT(use_first_card, ThrowsErrorWith("too old", "CUDA 11.8", "Update"));
  });
}

TEST(RuntimeDriver, ExplainsWhyItCouldNotStart) {
  with_mock_driver([] {
    for (const auto& [result, advice] : {std::pair{CUDA_ERROR_NO_DEVICE, "CUDA_VISIBLE_DEVICES"},
                                         {CUDA_ERROR_NOT_INITIALIZED, "'spawn'"},
                                         {CUDA_ERROR_STUB_LIBRARY, "LD_LIBRARY_PATH"},
                                         {CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "reboot"},
                                         {CUDA_ERROR_UNKNOWN, "nvidia-smi"}}) {
      const ScopedVariable failure("MOCK_CUDA_INIT_RESULT", std::to_string(result).c_str());
      EXPECT_THAT(use_first_card, ThrowsErrorWith("MOCK_ERROR (mocked)", advice));
    }
  });
}

TEST(RuntimeDriver, RefusesWorkInAForkedChild) {
  with_mock_driver([] {
    const Kernel kernel(card(0), small_kernel(), 32, 0);
    const pid_t child = fork();
    if (child == 0) {
      EXPECT_EQ(card_count(), 0);
      EXPECT_THAT([&] { launch(kernel); }, ThrowsErrorWith("forked", "'spawn'"));
      exit_with_failures();
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(launch(kernel).card, 0);
  });
}

TEST(RuntimeCard, DescribesACard) {
  with_mock_driver([] {
    EXPECT_THAT(card(1), FieldsAre(1, "Mock 1", 86, 132, 227 << 10, 228 << 10, 50 << 20));
  });
}

TEST(RuntimeCard, RefusesOldAndMissingCards) {
  with_mock_driver([] {
    EXPECT_THAT([] { card(2); }, ThrowsErrorWith("Mock 2", "7.5", "8.0"));
    EXPECT_THAT([] { card(3); }, ThrowsErrorWith("no CUDA device 3", "sees 3"));
    EXPECT_THAT([] { card(-1); }, ThrowsErrorWith("no CUDA device -1"));
  });
}

TEST(RuntimeCard, NamesArchitectures) {
  EXPECT_EQ(architecture_of(80), "sm_80");
  EXPECT_EQ(architecture_of(90), "sm_90a");
  EXPECT_EQ(architecture_of(120), "sm_120");
}

TEST(RuntimeKernel, PassesOnTheWholeLaunch) {
  with_mock_driver([] {
    int stream = 0;
    const Kernel kernel(card(1), small_kernel(), 128, 96 << 10);
    EXPECT_THAT(launch(kernel, 5, &stream), FieldsAre(1, 5, 128, 96 << 10, 100, &stream, 1, false));
  });
}

TEST(RuntimeKernel, HasClustersOnlyFromHopperOn) {
  with_mock_driver([] {
    const Kernel hopper(card(0), small_kernel(), 32, 0);
    EXPECT_EQ(hopper.resident_pairs(), 66);
    EXPECT_EQ(launch(hopper, 4, nullptr, {.cluster = 2}).cluster, 2);
    EXPECT_THAT([&] { launch(hopper, 3, nullptr, {.cluster = 2}); },
                ThrowsErrorWith("could not launch"));
    EXPECT_EQ(Kernel(card(1), small_kernel(), 32, 0).resident_pairs(), 0);
  });
}

TEST(RuntimeKernel, StartsEarlyOnlyWhereCardAndDriverCan) {
  with_mock_driver([] {
    const auto starts_early_on = [](int index) {
      const Kernel kernel(card(index), small_kernel(), 32, 0);
      return launch(kernel, 1, nullptr, {.starts_early = true}).starts_early;
    };
    EXPECT_TRUE(starts_early_on(0));
    EXPECT_FALSE(starts_early_on(1));
    const ScopedVariable version("MOCK_CUDA_VERSION", "12020");
    EXPECT_FALSE(starts_early_on(0));
  });
}

TEST(RuntimeKernel, ClearsOneCounter) {
  with_mock_driver([] {
    std::array<std::uint32_t, 2> counters{7, 7};
    Kernel(card(0), small_kernel(), 32, 0).clear(counters.data(), nullptr);
    EXPECT_THAT(counters, testing::ElementsAre(0, 7));
  });
}

TEST(RuntimeKernel, LeavesTheThreadAsItWas) {
  with_mock_driver([] {
    CUcontext other_card = nullptr;
    driver().cuDevicePrimaryCtxRetain(&other_card, 0);
    for (CUcontext before : {CUcontext{}, other_card}) {
      driver().cuCtxSetCurrent(before);
      const Kernel kernel(card(1), small_kernel(), 32, 0);
      EXPECT_EQ(current_context(), before);
      EXPECT_EQ(launch(kernel).card, 1);
      EXPECT_THAT([&] { launch(kernel, 0); }, ThrowsErrorWith("could not launch"));
      EXPECT_EQ(current_context(), before);
    }
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  });
}

TEST(RuntimeKernel, RefusesMoreSharedMemoryThanTheCardHas) {
  with_mock_driver([] {
    EXPECT_THAT([] { Kernel(card(0), small_kernel(), 32, 300000); },
                ThrowsErrorWith("300000", "232448", "smaller tiles"));
  });
}

TEST(RuntimeKernel, RecompilesAnEntryThatTheDriverRefuses) {
  with_mock_driver([] {
    const CacheKey key(small_kernel(), "sm_90a");
    ASSERT_TRUE(write_trusted_file(cache_folder().value(), key.file_name,
                                   encode_entry(key, {"not a cubin", "", "NVRTC 99.0"})));
    EXPECT_EQ(launch(Kernel(card(0), small_kernel(), 32, 0)).card, 0);
    EXPECT_THAT(find_cubin(small_kernel(), "sm_90a"),
                Optional(testing::Field(&Cubin::image, testing::StartsWith("\177ELF"))));
  });
}

}  // namespace
}  // namespace tileattn::runtime
