#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "budgets.hpp"
#include "cpp/runtime_support.hpp"
#include "runtime/nvrtc.hpp"
#include "tileattn/error.hpp"
#include "util/text.hpp"

namespace tileattn::compile_gate {
namespace {

/// Each release allocates registers a little differently from the one that the budgets are for.
constexpr int kAllowanceForOtherCompilers = 128;

bool contains(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

/// A kernel whose name contains one of `may_be_serialised` is let off ptxas's note about that.
void expect_clean(const std::vector<GatedKernel>& kernels,
                  const std::vector<const char*>& may_be_serialised = {}) {
  ASSERT_FALSE(kernels.empty());
  std::ifstream file(TILEATTN_GATE_BUDGETS);
  const Budgets recorded = Budgets::read(file);
  const int allowance = compiler_name() == recorded.compiler() ? 0 : kAllowanceForOtherCompilers;

  const std::vector<Measurement> measurements = measure(kernels);
  Budgets needed = recorded;
  for (const Measurement& measurement : measurements) needed.admit(measurement);

  for (const Measurement& measurement : measurements) {
    const auto& [kernel, used] = measurement;
    SCOPED_TRACE(kernel.source.name + " for " + kernel.architecture());
    std::vector<std::string> notes = used.notes;
    for (const char* name : may_be_serialised) {
      if (!contains(measurement.kernel.source.name, name)) continue;
      std::erase_if(notes, [](const std::string& note) { return contains(note, "(C7516)"); });
    }
    EXPECT_EQ(notes, std::vector<std::string>());
    EXPECT_LE(kernel.shared_bytes + used.static_shared_bytes, kernel.gpu.shared_bytes_per_cta);
    EXPECT_TRUE(recorded.covers(measurement, allowance))
        << "It is over its budget. To accept that, run `make record-budgets`, or put this line in "
        << TILEATTN_GATE_BUDGETS << ":\n"
        << needed.line_of(kernel);
  }
}

/// The first kernel from each file of kernels. Later GPUs than Hopper need a later NVRTC.
std::vector<GatedKernel> one_of_each_file() {
  std::vector<GatedKernel> sample;
  std::set<std::string> includes;
  for (const GatedKernel& kernel : default_kernels()) {
    const std::string include = kernel.source.text.substr(0, kernel.source.text.find('\n'));
    if (kernel.gpu.capability <= 90 && includes.insert(include).second) sample.push_back(kernel);
  }
  return sample;
}

TEST(CompileGate, EveryDefaultConfigIsClean) { expect_clean(default_kernels()); }

TEST(CompileGate, ASampleIsCleanWithTheOldestNvrtc) {
  const char* oldest = std::getenv("TILEATTN_OLDEST_NVRTC");
  if (oldest == nullptr || !std::filesystem::exists(oldest)) {
    GTEST_SKIP() << "needs NVRTC 12.1 at TILEATTN_OLDEST_NVRTC";
  }

  runtime::in_fresh_process([&] {
    const runtime::ScopedVariable chosen("TILEATTN_NVRTC", oldest);
    constexpr auto kOldest = runtime::Nvrtc::kOldest;
    ASSERT_EQ(compiler_name(), concat("NVRTC ", kOldest.major, '.', kOldest.minor));
    expect_clean(one_of_each_file(), {"hopper_backward_keys", "hopper_wide_"});
  });
}

Measurement measurement_of(int capability, int stores, int loads, int stack) {
  Measurement measurement;
  measurement.kernel.gpu.capability = capability;
  measurement.kernel.config = "(FP16, 64): some+flags";
  measurement.resources.spill_store_bytes = stores;
  measurement.resources.spill_load_bytes = loads;
  measurement.resources.stack_bytes = stack;
  return measurement;
}

TEST(CompileGateBudgets, CoverWhatWasRecordedAndNoMore) {
  Budgets recorded("NVRTC 1.0");
  recorded.admit(measurement_of(80, 4, 20, 40));
  std::stringstream text;
  recorded.write(text);

  const Budgets budgets = Budgets::read(text);
  EXPECT_EQ(budgets.compiler(), "NVRTC 1.0");
  EXPECT_TRUE(budgets.covers(measurement_of(80, 16, 32, 48)));
  EXPECT_FALSE(budgets.covers(measurement_of(80, 20, 32, 48)));
  EXPECT_FALSE(budgets.covers(measurement_of(80, 16, 36, 48)));
  EXPECT_FALSE(budgets.covers(measurement_of(80, 16, 32, 52)));
  EXPECT_TRUE(budgets.covers(measurement_of(86, 0, 0, 0)));
  EXPECT_FALSE(budgets.covers(measurement_of(86, 0, 0, 4)));
}

TEST(CompileGateBudgets, RefuseAMalformedTable) {
  for (const char* table : {"", "compiler NVRTC 1.0\nsm_80 16 16 (FP16, 64)"}) {
    std::istringstream text(table);
    EXPECT_THROW(Budgets::read(text), Error) << table;
  }
}

}  // namespace
}  // namespace tileattn::compile_gate
