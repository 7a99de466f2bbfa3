#include "runtime/compiler.hpp"

#include "runtime_support.hpp"

namespace tileattn::runtime {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Resources read_log(const std::string& log) { return resources_of({"", log, "NVRTC"}); }

TEST(RuntimeResources, TakesTheLargestOfEachFigure) {
  EXPECT_THAT(read_log("ptxas info    : Function properties for kernel\n"
                       "ptxas         .     24 bytes stack frame, 20 bytes spill stores, 36 bytes "
                       "spill loads\n"
                       "ptxas info    : Used 168 registers, used 1 barriers, 32 bytes cumulative "
                       "stack size, 512 bytes smem, 360 bytes cmem[0]\n"
                       "ptxas info    : Function properties for callee\n"
                       "    8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads\n"),
              FieldsAre(168, 20, 36, 32, 512, IsEmpty()));
}

TEST(RuntimeResources, CollectsPtxasNotes) {
  EXPECT_THAT(read_log("ptxas info    : (C7510) Potential Performance Loss: serialized\n"
                       "ptxas info    : Compiling entry function 'warning' for 'sm_90a'\n"
                       "ptxas warning : Value of minnctapersm is out of range\n"
                       "ptxas info    : Used 8 registers\n")
                  .notes,
              ElementsAre(HasSubstr("C7510"), HasSubstr("minnctapersm")));
}

TEST(RuntimeResources, RefusesALogWithNoReport) {
  EXPECT_THAT([] { read_log("silence"); }, ThrowsErrorWith("does not say", "silence"));
}

TEST(RuntimeResources, FindsNothingAmissInACleanKernel) {
  EXPECT_THAT(resources_of(compile(small_kernel(), "sm_80")),
              FieldsAre(testing::Gt(0), 0, 0, 0, 0, IsEmpty()));
}

TEST(RuntimeResources, FindsTheSpillsAndWarningOfAWastefulKernel) {
  const KernelSource source{"wasteful", R"(
      extern "C" __global__ __launch_bounds__(1024, 2) void wasteful(volatile int* data) {
        __shared__ volatile int words[100];
        int unused;
        int held[64];
        #pragma unroll
        for (int i = 0; i < 64; ++i) held[i] = data[i];
        words[threadIdx.x] = 1;
        #pragma unroll
        for (int i = 0; i < 64; ++i) data[i] = held[i];
      })"};
  const auto some = testing::Gt(0);
  EXPECT_THAT(resources_of(compile(source, "sm_80")),
              FieldsAre(32, some, some, some, 400, ElementsAre(HasSubstr("unused"))));
}

}  // namespace
}  // namespace tileattn::runtime
