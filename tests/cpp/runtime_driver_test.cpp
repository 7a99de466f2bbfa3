// GPUs, contexts and launches, against the mock driver.
#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <set>

#include "runtime/cache_files.hpp"
#include "runtime/cubin_cache.hpp"
#include "runtime/driver.hpp"
#include "runtime/kernel.hpp"
#include "runtime/stream.hpp"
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

void use_first_gpu() { gpu(0); }

MockLaunch launch(const Kernel& kernel, unsigned ctas = 1, void* stream = nullptr,
                  LaunchOptions options = {}, int gpu_index = 0) {
  MockLaunch record;
  MockLaunch* const parameter = &record;
  kernel.launch(ctas, static_cast<const void*>(&parameter), Stream(gpu_index, stream), options);
  return record;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  return context;
}

CUcontext primary_context(int index) {
  CUcontext context = nullptr;
  driver().cuDevicePrimaryCtxRetain(&context, index);
  return context;
}

TEST(RuntimeDriver, SaysHowToGetAMissingDriver) {
  const ScopedVariable unset("TILEATTN_DRIVER", nullptr);
  if (driver_major_version()) GTEST_SKIP() << "this machine has a driver";
  in_fresh_process([] {
    EXPECT_EQ(gpu_count(), 0);
    EXPECT_THAT(use_first_gpu, ThrowsErrorWith("libcuda.so.1", "Install it", "TILEATTN_DRIVER"));
  });
}

TEST(RuntimeDriver, ReportsABadOverrideAndTriesAgain) {
  in_fresh_process([] {
    const ScopedVariable chosen("TILEATTN_DRIVER", "/missing/libcuda.so");
    EXPECT_EQ(gpu_count(), 0);
    EXPECT_THAT(use_first_gpu, ThrowsErrorWith("TILEATTN_DRIVER", "/missing/libcuda.so"));
    chosen.set("libc.so.6");
    EXPECT_THAT(use_first_gpu, ThrowsErrorWith("TILEATTN_DRIVER", "no function cu"));
    chosen.set(TILEATTN_MOCK_DRIVER);
    EXPECT_EQ(gpu_count(), 3);
  });
}

TEST(RuntimeDriver, RefusesAnOldDriver) {
  with_mock_driver([] {
    const ScopedVariable version("MOCK_CUDA_VERSION", "11080");
    EXPECT_THAT(use_first_gpu, ThrowsErrorWith("too old", "CUDA 11.8", "Update"));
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
      EXPECT_THAT(use_first_gpu, ThrowsErrorWith("MOCK_ERROR (mocked)", advice));
    }
  });
}

TEST(RuntimeDriver, RefusesWorkInAForkedChild) {
  with_mock_driver([] {
    const Kernel kernel(gpu(0), small_kernel(), 32, 0);
    const pid_t child = fork();
    if (child == 0) {
      EXPECT_EQ(gpu_count(), 0);
      EXPECT_THAT([&] { launch(kernel); }, ThrowsErrorWith("forked", "'spawn'"));
      exit_with_failures();
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(launch(kernel).gpu, 0);
  });
}

TEST(RuntimeGpu, DescribesAGpu) {
  with_mock_driver(
      [] { EXPECT_THAT(gpu(1), FieldsAre(1, "Mock 1", 86, 132, 227 << 10, 228 << 10, 50 << 20)); });
}

TEST(RuntimeGpu, RefusesOldAndMissingGpus) {
  with_mock_driver([] {
    EXPECT_THAT([] { gpu(2); }, ThrowsErrorWith("Mock 2", "7.5", "8.0"));
    EXPECT_THAT([] { gpu(3); }, ThrowsErrorWith("no CUDA device 3", "sees 3"));
    EXPECT_THAT([] { gpu(-1); }, ThrowsErrorWith("no CUDA device -1"));
  });
}

TEST(RuntimeGpu, NamesArchitectures) {
  EXPECT_EQ(architecture_of(80), "sm_80");
  EXPECT_EQ(architecture_of(90), "sm_90a");
  EXPECT_EQ(architecture_of(120), "sm_120");
}

TEST(RuntimeKernel, PassesOnTheWholeLaunch) {
  with_mock_driver([] {
    CUstream_st stream{primary_context(1)};
    const Kernel kernel(gpu(1), small_kernel(), 128, 96 << 10);
    EXPECT_THAT(launch(kernel, 5, &stream, {}, 1),
                FieldsAre(1, 5, 128, 96 << 10, 100, &stream, 1, false, stream.context));
  });
}

TEST(RuntimeKernel, HasClustersOnlyFromHopperOn) {
  with_mock_driver([] {
    const Kernel hopper(gpu(0), small_kernel(), 32, 0);
    EXPECT_EQ(hopper.resident_pairs(Stream(0)), 66);
    EXPECT_EQ(launch(hopper, 4, nullptr, {.cluster = 2}).cluster, 2);
    EXPECT_THAT([&] { launch(hopper, 3, nullptr, {.cluster = 2}); },
                ThrowsErrorWith("could not launch"));
    EXPECT_EQ(Kernel(gpu(1), small_kernel(), 32, 0).resident_pairs(Stream(1)), 0);
  });
}

TEST(RuntimeKernel, IsADependentLaunchOnlyWhereGpuAndDriverCan) {
  with_mock_driver([] {
    const auto is_dependent_on = [](int index) {
      const Kernel kernel(gpu(index), small_kernel(), 32, 0);
      return launch(kernel, 1, nullptr, {.is_dependent = true}, index).is_dependent;
    };
    EXPECT_TRUE(is_dependent_on(0));
    EXPECT_FALSE(is_dependent_on(1));
    const ScopedVariable version("MOCK_CUDA_VERSION", "12020");
    EXPECT_FALSE(is_dependent_on(0));
  });
}

TEST(RuntimeKernel, GetsACounterOfItsOwnInAGraph) {
  with_mock_driver([] {
    std::set<const std::uint32_t*> counters{Stream(0).counter().address};
    const ScopedVariable capturing("MOCK_CUDA_CAPTURE_STATUS", "1");
    for (int launch = 0; launch < 40'000; ++launch) {
      const std::uint32_t* const counter = Stream(0).counter().address;
      ASSERT_EQ(*counter, 0);
      ASSERT_TRUE(counters.insert(counter).second);
    }
  });
}

TEST(RuntimeKernel, LeasesAStreamsCounterToOneThreadAtATime) {
  with_mock_driver([] {
    const auto ask = [](CUstream_st* stream) {
      return std::async(std::launch::async, [=] { return Stream(0, stream).counter().address; });
    };
    CounterLease first = Stream(0).counter();
    auto second = ask(nullptr);
    CUstream_st other{primary_context(0)};
    EXPECT_NE(ask(&other).get(), first.address);
    EXPECT_EQ(second.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    first.lock.unlock();
    EXPECT_EQ(second.get(), first.address);
  });
}

TEST(RuntimeKernel, LeavesTheThreadAsItWas) {
  with_mock_driver([] {
    for (CUcontext before : {CUcontext{}, primary_context(0)}) {
      driver().cuCtxSetCurrent(before);
      const Kernel kernel(gpu(1), small_kernel(), 32, 0);
      EXPECT_EQ(current_context(), before);
      EXPECT_EQ(launch(kernel, 1, nullptr, {}, 1).gpu, 1);
      EXPECT_THAT([&] { launch(kernel, 0, nullptr, {}, 1); }, ThrowsErrorWith("could not launch"));
      EXPECT_EQ(current_context(), before);
    }
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  });
}

TEST(RuntimeKernel, RefusesMoreSharedMemoryThanTheGpuHas) {
  with_mock_driver([] {
    EXPECT_THAT([] { Kernel(gpu(0), small_kernel(), 32, 300000); },
                ThrowsErrorWith("300000", "232448", "smaller tiles"));
  });
}

TEST(RuntimeKernel, RecompilesAnEntryThatTheDriverRefuses) {
  with_mock_driver([] {
    const CacheKey key(small_kernel(), "sm_90a");
    ASSERT_TRUE(write_trusted_file(cache_folder().value(), key.file_name,
                                   encode_entry(key, {"not a cubin", "", "NVRTC 99.0"})));
    EXPECT_EQ(launch(Kernel(gpu(0), small_kernel(), 32, 0)).gpu, 0);
    EXPECT_THAT(find_cubin(small_kernel(), "sm_90a"),
                Optional(testing::Field(&Cubin::image, testing::StartsWith("\177ELF"))));
  });
}

CUctx_st green_context(unsigned long long id, int multiprocessors) {
  return {.id = id, .multiprocessors = multiprocessors, .is_green = true};
}

TEST(RuntimeContext, OfADefaultStreamIsTheCurrentOne) {
  with_mock_driver([] {
    const Kernel kernel(gpu(0), small_kernel(), 32, 96 << 10);
    std::array contexts = {green_context(1, 16), CUctx_st{.id = 2}};
    for (CUctx_st& context : contexts) {
      driver().cuCtxSetCurrent(&context);
      for (CUstream stream : {CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
        EXPECT_EQ(launch(kernel, 2, stream, {.cluster = 2}).context, &context);
        EXPECT_EQ(Stream(0, stream).gpu().sm_count, context.multiprocessors);
        EXPECT_EQ(kernel.resident_pairs(Stream(0, stream)), context.multiprocessors / 2);
      }
      EXPECT_EQ(gpu(0).sm_count, 132);
      EXPECT_EQ(current_context(), &context);
    }
  });
}

TEST(RuntimeContext, OfAnyOtherStreamIsThatStreams) {
  with_mock_driver([] {
    std::array contexts = {green_context(1, 16), green_context(2, 24), CUctx_st{.id = 3}};
    driver().cuCtxSetCurrent(&contexts.front());
    const Kernel kernel(gpu(0), small_kernel(), 32, 96 << 10);
    for (const char* version : {"12080", "13000"}) {
      const ScopedVariable driver_version("MOCK_CUDA_VERSION", version);
      for (CUcontext before : {CUcontext{}, primary_context(0), primary_context(1), &contexts[1]}) {
        driver().cuCtxSetCurrent(before);
        for (CUctx_st& context : contexts) {
          CUstream_st stream{&context};
          EXPECT_EQ(launch(kernel, 1, &stream).context, &context);
          EXPECT_EQ(Stream(0, &stream).gpu().sm_count, context.multiprocessors);
          EXPECT_EQ(kernel.resident_pairs(Stream(0, &stream)), context.multiprocessors / 2);
          EXPECT_EQ(current_context(), before);
        }
      }
    }
  });
}

TEST(RuntimeContext, IsThePrimaryOneOnAThreadWithNoneOfThatGpu) {
  with_mock_driver([] {
    CUctx_st green = green_context(1, 16);
    driver().cuCtxSetCurrent(&green);
    const Kernel kernel(gpu(0), small_kernel(), 32, 0);
    EXPECT_EQ(std::async(std::launch::async, [&] { return launch(kernel).context; }).get(),
              primary_context(0));
    EXPECT_EQ(launch(Kernel(gpu(1), small_kernel(), 32, 0), 1, nullptr, {}, 1).context,
              primary_context(1));
    driver().cuCtxSetCurrent(primary_context(2));  // a GPU that is too old for tileattn
    EXPECT_EQ(launch(kernel).context, primary_context(0));
  });
}

TEST(RuntimeContext, IsNotMistakenForAnEarlierOneWithItsHandle) {
  with_mock_driver([] {
    CUctx_st context = green_context(1, 16);
    driver().cuCtxSetCurrent(&context);
    const Kernel kernel(gpu(0), small_kernel(), 32, 96 << 10);
    const std::uint32_t* const counter = Stream(0).counter().address;
    EXPECT_EQ(kernel.resident_pairs(Stream(0)), 8);

    context.id = 0;
    EXPECT_THAT([&] { launch(kernel); }, ThrowsErrorWith("could not identify the call's context"));

    context = {.id = 2, .multiprocessors = 6, .is_green = true, .has_clusters = false};
    EXPECT_EQ(launch(kernel).context, &context);
    EXPECT_EQ(Stream(0).gpu().sm_count, 6);
    EXPECT_EQ(kernel.resident_pairs(Stream(0)), 0);
    EXPECT_NE(Stream(0).counter().address, counter);
  });
}

TEST(RuntimeContext, HoldsTheCountersOfItsStreams) {
  with_mock_driver([] {
    CUctx_st own{.id = 1};
    CUstream_st stream{&own};
    const std::uint32_t* const counter = Stream(0, &stream).counter().address;
    ASSERT_NE(counter, nullptr);
    EXPECT_EQ(*counter, 0);
    EXPECT_EQ(Stream(0, &stream).counter().address, counter);
    const std::uint32_t* const of_primary = Stream(0).counter().address;
    driver().cuCtxSetCurrent(&own);
    EXPECT_THAT(Stream(0).counter().address, testing::Not(testing::AnyOf(counter, of_primary)));
    EXPECT_EQ(own.allocations, 1);
  });
}

TEST(RuntimeContext, RefusesAStreamOfAnotherGpu) {
  with_mock_driver([] {
    CUstream_st stream{primary_context(1)};
    EXPECT_THAT([&] { launch(Kernel(gpu(0), small_kernel(), 32, 0), 1, &stream); },
                ThrowsErrorWith("stream belongs to CUDA device 1", "on device 0"));
  });
}

}  // namespace
}  // namespace tileattn::runtime
