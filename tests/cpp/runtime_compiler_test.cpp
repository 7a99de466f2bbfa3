// Finding NVRTC and compiling with it, which needs no GPU.
#include <array>
#include <fstream>
#include <future>
#include <vector>

#include "runtime/compiler.hpp"
#include "runtime/nvrtc.hpp"
#include "runtime_support.hpp"

namespace tileattn::runtime {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::StartsWith;

TEST(RuntimeCompiler, GivesACubinAndPtxasReport) {
  for (const char* architecture : {"sm_80", "sm_90a"}) {
    const Cubin cubin = compile(small_kernel(), architecture);
    EXPECT_THAT(cubin.image, StartsWith("\177ELF"));
    EXPECT_THAT(cubin.log, testing::AllOf(HasSubstr(architecture), HasSubstr("registers")));
    EXPECT_THAT(cubin.compiler, testing::MatchesRegex("NVRTC [0-9]+\\.[0-9]+"));
  }
}

TEST(RuntimeCompiler, TakesEmbeddedHeadersAndPlainCpp20) {
  const KernelSource source{"kernel", R"(
      #include "tileattn/dtype.hpp"
      template <class T> concept Small = sizeof(T) <= 4;
      int number(Small auto value) { return static_cast<int>(value); }
      extern "C" __global__ void kernel(int* out) { *out = number(tileattn::DType::bf16); })"};
  EXPECT_THAT(compile(source, "sm_80").log, HasSubstr("'kernel'"));
}

TEST(RuntimeCompiler, EmbedsDeviceCodeAndConfigsOnly) {
  std::vector<std::string> names;
  for (const EmbeddedSource& source : embedded_sources()) names.emplace_back(source.name);
  EXPECT_THAT(names, testing::Contains("tileattn/ampere_config.hpp"));
  EXPECT_THAT(names, testing::Contains(StartsWith("device/kernels/")));
  EXPECT_THAT(names,
              testing::Each(testing::MatchesRegex("device/.*|tileattn/(dtype|.*_config).hpp")));
}

TEST(RuntimeCompiler, CompilesOnManyThreads) {
  const KernelSource source = small_kernel();
  std::array<std::future<Cubin>, 4> cubins;
  for (auto& cubin : cubins) cubin = std::async(std::launch::async, compile, source, "sm_80");
  const std::string expected = compile(source, "sm_80").image;
  for (auto& cubin : cubins) EXPECT_EQ(cubin.get().image, expected);
}

TEST(RuntimeCompiler, ReportsErrors) {
  EXPECT_THAT([] { compile({"broken", "int x = unknown_name;"}, "sm_80"); },
              ThrowsErrorWith("broken", "sm_80", "unknown_name"));
  EXPECT_THAT([] { compile(small_kernel(), "sm_990"); }, ThrowsErrorWith("sm_990", "newer"));
  EXPECT_THAT([] { compile(small_kernel(), "compute_80"); },
              ThrowsErrorWith("compute_80", "sm_80"));
}

fs::path real_nvrtc() {
  return fs::canonical(load_nvrtc({}, std::nullopt, "sm_80").library.file());
}

TEST(RuntimeNvrtc, TakesAFileOrAFolderAsTheOverride) {
  const fs::path file = real_nvrtc();
  for (const fs::path& place : {file, file.parent_path()}) {
    const ScopedVariable chosen("TILEATTN_NVRTC", place.c_str());
    EXPECT_EQ(real_nvrtc(), file);
  }
}

TEST(RuntimeNvrtc, ReportsABadOverrideAndTriesAgain) {
  in_fresh_process([] {
    const auto compile_kernel = [] { compile(small_kernel(), "sm_80"); };
    {
      const ScopedVariable chosen("TILEATTN_NVRTC", "/missing/libnvrtc.so");
      EXPECT_THAT(compile_kernel, ThrowsErrorWith("TILEATTN_NVRTC", "/missing/libnvrtc.so"));
    }
    EXPECT_NO_THROW(compile_kernel());
  });
}

TEST(RuntimeNvrtc, SkipsOnesTooNewForTheDriverAndListsWhatItTried) {
  const int major = load_nvrtc({}, std::nullopt, "sm_80").version().major;
  const ScopedVariable chosen("TILEATTN_NVRTC", nullptr);
  const ScopedVariable toolkit("CUDA_HOME", "/missing/toolkit");
  const std::array<fs::path, 1> sites = {"/missing/site"};
  EXPECT_THAT([&] { load_nvrtc(sites, 11, "sm_80"); },
              ThrowsErrorWith("pip install", "NVRTC " + std::to_string(major),
                              "too new for a CUDA 11 driver", "/missing/site/nvidia/cu13/lib",
                              "/missing/site/nvidia/cuda_nvrtc/lib", "/missing/toolkit/lib64"));
}

TEST(RuntimeNvrtc, LooksInTheFoldersThatItWasGiven) {
  in_fresh_process([] {
    const ScopedVariable chosen("TILEATTN_NVRTC", nullptr);
    const ScopedVariable mock("TILEATTN_DRIVER", TILEATTN_MOCK_DRIVER);
    const ScopedVariable older_than_any_nvrtc("MOCK_CUDA_VERSION", "11000");
    add_nvrtc_search_folder("/missing/site");
    EXPECT_THAT([] { compile(small_kernel(), "sm_80"); }, ThrowsErrorWith("/missing/site/nvidia"));
  });
}

std::string loaded_libraries() {
  std::ifstream maps("/proc/self/maps");
  return {std::istreambuf_iterator(maps), {}};
}

/// Folders of packages, in order, each with a mock of one version.
class MockSites {
 public:
  MockSites(std::initializer_list<std::string> versions) {
    for (const std::string& version : versions) {
      const fs::path& site = sites_.emplace_back(root_.path() / ("v" + version));
      fs::create_directories(site / "nvidia/cuda_nvrtc/lib");
      fs::copy_file(TILEATTN_MOCK_NVRTC, site / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12");
    }
  }

  [[nodiscard]] std::string choice(const char* architecture = "sm_42", int driver = 13) const {
    std::string name = load_nvrtc(sites_, driver, architecture).name();
    EXPECT_THAT(loaded_libraries(), testing::Not(HasSubstr(root_.path())));
    return name;
  }

 private:
  ScopedVariable unset_{"TILEATTN_NVRTC", nullptr};
  TemporaryFolder root_;
  std::vector<fs::path> sites_;
};

TEST(RuntimeNvrtc, TakesTheFirstRecentOneOrElseTheNewest) {
  EXPECT_EQ(MockSites({"12.1", "12.4", "13.0"}).choice(), "NVRTC 12.4");
  EXPECT_EQ(MockSites({"12.1", "12.3", "12.2"}).choice(), "NVRTC 12.3");
  EXPECT_EQ(MockSites({"12.0", "12.1"}).choice(), "NVRTC 12.1");
  EXPECT_EQ(MockSites({"13.0", "12.1"}).choice("sm_42", 12), "NVRTC 12.1");
}

TEST(RuntimeNvrtc, SaysWhyEachOneCannotServe) {
  const MockSites sites({"12.0", "12.1", "13.0"});
  EXPECT_EQ(sites.choice("sm_43a"), "NVRTC 13.0");
  EXPECT_THAT([&] { return sites.choice("sm_43", 12); },
              ThrowsErrorWith("12.0 is too old", "12.1 does not know sm_43", "13.0 is too new",
                              "pip install \"nvidia-cuda-nvrtc-cu12>=12.8\""));
}

// CuPy and cuda-bindings take any copy that is loaded.
TEST(RuntimeNvrtc, StaysLoadedOnlyIfSomeoneElseLoadedIt) {
  in_fresh_process([] {
    compile(small_kernel(), "sm_80");
    EXPECT_THAT(loaded_libraries(), testing::Not(HasSubstr("libnvrtc")));
    const SharedLibrary of_a_framework(real_nvrtc());
    compile(small_kernel(), "sm_80");
    EXPECT_THAT(loaded_libraries(), HasSubstr(of_a_framework.file()));
  });
}

}  // namespace
}  // namespace tileattn::runtime
