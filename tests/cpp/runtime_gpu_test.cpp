// The runtime on a real GPU.
#include <future>

#include "runtime/driver.hpp"
#include "runtime/kernel.hpp"
#include "runtime/stream.hpp"
#include "runtime_support.hpp"

namespace tileattn::runtime {
namespace {

/// What a framework would call, and tileattn does not.
struct FrameworkDriver {
  SharedLibrary library;

  TILEATTN_IMPORT(cuMemAlloc);
  TILEATTN_IMPORT(cuMemFree);
  TILEATTN_IMPORT(cuMemcpyDtoH);
  TILEATTN_IMPORT(cuCtxSynchronize);
  TILEATTN_IMPORT(cuCtxDestroy);
  TILEATTN_IMPORT(cuDevicePrimaryCtxReset);
  TILEATTN_IMPORT(cuStreamCreate);
  TILEATTN_IMPORT(cuStreamDestroy);
  TILEATTN_IMPORT(cuStreamBeginCapture);
  TILEATTN_IMPORT(cuStreamEndCapture);
  TILEATTN_IMPORT(cuGraphInstantiateWithFlags);
  TILEATTN_IMPORT(cuGraphLaunch);
  TILEATTN_IMPORT(cuGraphExecDestroy);
  TILEATTN_IMPORT(cuGraphDestroy);

  // The version that every driver has, whichever the header names.
  CUresult (*create_context)(CUcontext*, unsigned, CUdevice) =
      library.function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2");
};

void ok(CUresult result) { driver().check(result, "do what the test asked"); }

constexpr int kSharedBytes = 96 << 10;  // twice what a kernel gets without opting in

/// Passes the number of its threads through the last word of shared memory.
Kernel load_counting_kernel(int threads) {
  const KernelSource source{"count_threads", R"(
      extern "C" __global__ void count_threads(int* out) {
        extern __shared__ int words[];
        constexpr int kLast = (96 << 10) / 4 - 1;
        if (threadIdx.x == blockDim.x - 1) words[kLast] = gridDim.x * blockDim.x;
        __syncthreads();
        if (blockIdx.x == 0 && threadIdx.x == 0) *out = words[kLast];
      })"};
  return {gpu(0), source, threads, kSharedBytes};
}

class RuntimeGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
    CUcontext context = nullptr;
    ok(driver().cuDevicePrimaryCtxRetain(&context, 0));
    ok(driver().cuCtxSetCurrent(context));
    ok(cuda().cuMemAlloc(&count, sizeof(int)));
  }

  void TearDown() override {
    if (count != 0) ok(cuda().cuMemFree(count));
  }

  static FrameworkDriver cuda() { return {driver().library}; }

  static int read(CUdeviceptr address) {
    int value = 0;
    ok(cuda().cuCtxSynchronize());
    ok(cuda().cuMemcpyDtoH(&value, address, sizeof value));
    return value;
  }

  TemporaryCache cache;
  CUdeviceptr count = 0;
};

TEST_F(RuntimeGpu, LoadsAndLaunchesOnAThreadWithNoContext) {
  auto context_afterwards = std::async(std::launch::async, [&] {
    load_counting_kernel(64).launch(3, &count, Stream(0));
    CUcontext context = nullptr;
    ok(driver().cuCtxGetCurrent(&context));
    return context;
  });
  EXPECT_EQ(context_afterwards.get(), nullptr);
  EXPECT_EQ(read(count), 3 * 64);
}

TEST_F(RuntimeGpu, LoadsWhileAGraphIsCaptured) {
  CUstream stream = nullptr;
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ok(cuda().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  ok(cuda().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  load_counting_kernel(32).launch(5, &count, Stream(0, stream));
  ok(cuda().cuStreamEndCapture(stream, &graph));
  ok(cuda().cuGraphInstantiateWithFlags(&executable, graph, 0));
  ok(cuda().cuGraphLaunch(executable, stream));
  EXPECT_EQ(read(count), 5 * 32);
  ok(cuda().cuGraphExecDestroy(executable));
  ok(cuda().cuGraphDestroy(graph));
  ok(cuda().cuStreamDestroy(stream));
}

TEST_F(RuntimeGpu, RunsInEachContextThatItsCallerCreates) {
  const Kernel kernel = load_counting_kernel(32);
  for (unsigned ctas = 1; ctas <= 3; ++ctas) {  // a later context may get an earlier one's handle
    CUcontext own = nullptr;
    CUstream stream = nullptr;
    ok(cuda().create_context(&own, 0, 0));
    ok(cuda().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    std::async(std::launch::async, [&] {
      std::uint32_t* const counter = Stream(0, stream).counter().address;
      ASSERT_NE(counter, nullptr);
      kernel.launch(ctas, static_cast<const void*>(&counter), Stream(0, stream));
    }).get();
    EXPECT_EQ(read(reinterpret_cast<CUdeviceptr>(Stream(0, stream).counter().address)), ctas * 32);
    ok(cuda().cuCtxDestroy(own));
  }
  kernel.launch(7, &count, Stream(0));
  EXPECT_EQ(read(count), 7 * 32);
}

TEST_F(RuntimeGpu, SurvivesAResetOfTheGpu) {
  const Kernel kernel = load_counting_kernel(32);
  const std::uint32_t* const lost = Stream(0).counter().address;
  kernel.launch(1, static_cast<const void*>(&lost), Stream(0));
  ok(cuda().cuDevicePrimaryCtxReset(0));
  SetUp();
  std::uint32_t* const counter = Stream(0).counter().address;
  ASSERT_NE(counter, nullptr);
  EXPECT_EQ(read(reinterpret_cast<CUdeviceptr>(counter)), 0);
  kernel.launch(2, static_cast<const void*>(&counter), Stream(0));
  EXPECT_EQ(read(reinterpret_cast<CUdeviceptr>(counter)), 2 * 32);
  ok(driver().cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(counter), 0, 1, nullptr));
}

}  // namespace
}  // namespace tileattn::runtime
