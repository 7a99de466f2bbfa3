// Checks of the probes' text, which need neither a GPU nor the emulator.
#include <algorithm>

#include "probe.hpp"
#include "runtime/compiler.hpp"

namespace tileattn::conformance {
namespace {

/// Every primitive is `__forceinline__`, and its name ends at the next parenthesis.
std::vector<std::string> function_names(std::string_view header) {
  constexpr std::string_view kMarker = "__forceinline__ ";
  std::vector<std::string> names;
  for (auto at = header.find(kMarker); at != header.npos; at = header.find(kMarker, at + 1)) {
    const std::size_t end = header.find('(', at);
    const std::size_t begin = header.find_last_of(" \n*&", end) + 1;
    names.emplace_back(header.substr(begin, end - begin));
  }
  return names;
}

/// Goes by name, so it cannot tell overloads apart.
bool is_probed(const std::string& function) {
  return std::ranges::any_of(UntypedProbe::all(), [&](const UntypedProbe* probe) {
    return probe->body().find("ptx::" + function + '(') != std::string::npos ||
           probe->body().find("ptx::" + function + '<') != std::string::npos;
  });
}

TEST(ProbeSources, UseEveryPrimitive) {
  int functions = 0;
  for (const runtime::EmbeddedSource& header : primitive_headers()) {
    for (const std::string& function : function_names(header.text)) {
      EXPECT_TRUE(is_probed(function)) << "no probe calls " << function << " of " << header.name;
      ++functions;
    }
  }
  EXPECT_GT(functions, 0);
}

void expect_all_compile(std::string_view architecture) {
  for (const UntypedProbe* probe : UntypedProbe::all()) {
    if (probe->needs_hopper() && architecture != "sm_90a") continue;
    const runtime::Cubin cubin = runtime::compile(probe->source(), architecture);
    EXPECT_NE(cubin.image.find(probe->source().name), std::string::npos);
    EXPECT_TRUE(runtime::resources_of(cubin).notes.empty()) << cubin.log;
  }
}

TEST(ProbeSources, CompileForAmpere) { expect_all_compile("sm_80"); }

TEST(ProbeSources, CompileForHopper) { expect_all_compile("sm_90a"); }

}  // namespace
}  // namespace tileattn::conformance
